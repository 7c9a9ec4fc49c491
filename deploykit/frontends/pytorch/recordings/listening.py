"""See each call of a module as it happens, for `deploykit.record`."""

import dis
import inspect
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from deploykit.errors import DeploykitError
from deploykit.frontends.pytorch.binding import flat_results, signature_of
from deploykit.frontends.pytorch.internals import around_hooks
from deploykit.frontends.pytorch.loading import Network, unwrapped
from deploykit.frontends.pytorch.modes import layers_in_training
from deploykit.frontends.pytorch.recordings.arguments import described
from deploykit.frontends.pytorch.recordings.attributes import AttributeLog
from deploykit.frontends.pytorch.structures import flattened
from deploykit.samples import Arrays
from deploykit.samples.arguments import Argument
from deploykit.samples.batch_axis import likeliest_axis
from deploykit.samples.items import as_array
from deploykit.samples.recording import SampleRecording

_NO_MORE: dict[Any, Any] = {inspect.Parameter.VAR_POSITIONAL: (), inspect.Parameter.VAR_KEYWORD: {}}


class Listener:
    """Called in place of `owner`'s method `name`."""

    def __init__(self, live: Any, recording: SampleRecording) -> None:
        module, name = (live, "forward") if isinstance(live, nn.Module) else (getattr(live, "__self__", None), "")
        if not isinstance(module, nn.Module):
            raise DeploykitError(
                f"a {type(live).__name__} cannot be recorded. Give an nn.Module, a method of one, or an "
                "InferenceSession."
            )
        self.owner, self.name, self._recording = module, name or live.__name__, recording
        self._method = getattr(module, self.name)
        network = Network(unwrapped(module), self.name, [])
        self._signature, recording.method = signature_of(network), network.name
        self._attributes = AttributeLog(module, self.name)
        self._versions: set[tuple[int, ...]] = set()  # of the parameters, which training changes
        self._hooks, self._is_in_call = ExitStack(), False
        self.called_instead = ""  # another method that took tensors, while nothing was recorded

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._heard(self._method, *arguments, **keywords)

    def _heard(self, method: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        if self._is_in_call:
            return method(*arguments, **keywords)
        module, recording = self.owner, self._recording
        self._hooks.close()
        passed = self._signature.bind(*arguments, **keywords).arguments
        forms, given = _described(self._signature, passed)
        before, random_state = self._attributes.before(), torch.get_rng_state()
        with ExitStack() as stack:
            seen = [] if recording else stack.enter_context(batches_seen(module))
            stack.enter_context(patch.object(self, "_is_in_call", True))
            returned = method(*arguments, **keywords)
        if seen:
            recording.batch_axes = _batch_axes(given, seen[0])
        self._versions.add(tuple(x._version for x in module.parameters() if not x.is_inference()))
        is_random = not torch.equal(random_state, torch.get_rng_state())
        recording.repeatable &= len(self._versions) == 1 and not is_random and not layers_in_training(module)
        recording.low_precision |= torch.is_autocast_enabled("cpu") or not all(map(_is_precise, module.parameters()))
        recording.passed |= passed.keys()
        results = {own or f"output_{n}": as_array(x) for n, (own, x) in enumerate(flat_results(returned))}
        _, left = _described(self._signature, passed)
        recording.add(given, results, forms, (before, self._attributes.after()), left)
        return returned

    @contextmanager
    def listening(self, folder: Path) -> Iterator[None]:
        # The module's own hooks are part of what is exported, so a call is heard before they run.
        hooked = around_hooks(self.owner, self._heard) if self.name == "forward" else nullcontext()
        with hooked, ExitStack() as self._hooks:
            self._hooks.enter_context(_before_each_layer(self.owner, self._note_caller))
            yield
        self._attributes.remember(folder, self._recording.first_attributes())

    def _note_caller(self, layer: nn.Module, arguments: tuple[Any, ...]) -> None:
        if self.called_instead:
            return
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            code, names = frame.f_code, frame.f_locals
            assigned = {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_FAST"}
            given = [names.get(name) for name in code.co_varnames[: code.co_argcount] if name not in assigned]
            if given and given[0] is self.owner and any(flattened(given, torch.Tensor)):
                self.called_instead = code.co_name  # the outermost is the last


def _described(signature: inspect.Signature, passed: dict[str, Any]) -> tuple[list[Argument], Arrays]:
    """Defaults too, since another call may pass something in their place."""
    forms, arrays = [], Arrays()
    for name, parameter in signature.parameters.items():
        nothing = _NO_MORE.get(parameter.kind)
        default = nothing if isinstance(parameter.default, torch.Tensor | type) else parameter.default
        form, own = described(name, passed.get(name, default))
        forms.append(form)
        arrays |= own
    return forms, arrays


def _is_precise(tensor: torch.Tensor) -> bool:
    """A GPU multiplies float32 in TF32."""
    return tensor.is_cpu and tensor.dtype not in (torch.float16, torch.bfloat16)


class Batch(NamedTuple):
    rows: int
    time_first: bool = False


@contextmanager
def batches_seen(module: nn.Module) -> Iterator[list[Batch]]:
    """The batch of each recurrent layer that runs, and of each layer that is called step after step."""
    seen: list[Batch] = []
    calls = Counter[nn.Module]()

    def look(layer: nn.Module, arguments: tuple[Any, ...]) -> None:
        calls[layer] += 1
        x = arguments[0] if arguments else None
        if isinstance(x, PackedSequence):
            seen.append(Batch(int(x.batch_sizes[0])))
        elif isinstance(layer, nn.RNNBase) and isinstance(x, torch.Tensor):
            seen.append(Batch(x.shape[not layer.batch_first] if x.ndim == 3 else 1, not layer.batch_first))
        elif isinstance(x, torch.Tensor) and x.ndim > 1 and (calls[layer] > 1 or isinstance(layer, nn.RNNCellBase)):
            seen.append(Batch(len(x)))

    with _before_each_layer(module, look):
        yield seen


@contextmanager
def _before_each_layer(module: nn.Module, hook: Callable[[nn.Module, tuple[Any, ...]], None]) -> Iterator[None]:
    with ExitStack() as hooks:
        for layer in module.modules():
            if not isinstance(layer, torch.jit.ScriptModule):
                hooks.enter_context(layer.register_forward_pre_hook(hook))
        yield


def _batch_axes(inputs: Arrays, batch: Batch) -> dict[str, int]:
    first = next((x for x in inputs.values() if x.ndim), np.zeros(()))
    # A batch of 1 may be folded together with another axis, such as frequency, which is then no batch.
    if batch.rows == 1 or batch.rows not in first.shape[:2] or first.shape[0] == 1:
        return {}
    return {name: axis for name, x in inputs.items() if (axis := likeliest_axis(x.shape, *batch))}
