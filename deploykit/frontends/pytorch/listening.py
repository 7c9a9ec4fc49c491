"""See each call of a module as it happens, for `deploykit.record`."""

import inspect
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from deploykit.errors import DeploykitError
from deploykit.frontends.pytorch.binding import flat_results, signature_of
from deploykit.frontends.pytorch.loading import Network, unwrapped
from deploykit.frontends.pytorch.recorded_arguments import described
from deploykit.frontends.pytorch.reviving import EVERY_MODULES_OWN
from deploykit.frontends.pytorch.structures import children, is_record
from deploykit.samples import Arrays
from deploykit.samples.arguments import Argument
from deploykit.samples.batch_axis import likeliest_axis
from deploykit.samples.items import as_array
from deploykit.samples.recording import Digests, Recording, digests

_MOST_ITEMS = 256  # of a container in an attribute. A longer one, such as a vocabulary, is known by its length


def listener(live: Any, recording: Recording) -> tuple[nn.Module, str, Callable[..., Any]]:
    """The module, the name of its method, and what to call in that method's place."""
    module, name = (live, "forward") if isinstance(live, nn.Module) else (getattr(live, "__self__", None), "")
    if not isinstance(module, nn.Module):
        raise DeploykitError(
            f"a {type(live).__name__} cannot be recorded. Give an nn.Module, a method of one, or an InferenceSession."
        )
    name = name or live.__name__
    method, signature = getattr(module, name), signature_of(Network(unwrapped(module), name, []))
    versions: set[tuple[int, ...]] = set()

    def listening(*arguments: Any, **keywords: Any) -> Any:
        passed = signature.bind(*arguments, **keywords).arguments
        forms, given = _described(signature, passed)
        before, random_state = _attributes(module), torch.get_rng_state()
        with ExitStack() as stack:
            seen = [] if recording else stack.enter_context(batches_seen(module))
            returned = method(*arguments, **keywords)
        if seen:
            recording.batch_axes = _batch_axes(given, seen[0])
        tensors = [x for x in module.parameters() if not x.is_inference()]
        versions.add(tuple(x._version for x in tensors))
        is_random = not torch.equal(random_state, torch.get_rng_state())
        recording.repeatable &= len(versions) == 1 and not is_random and not _is_training(module)
        recording.low_precision |= torch.is_autocast_enabled("cpu") or not all(map(_is_precise, module.parameters()))
        recording.passed |= passed.keys()
        results = {own or f"output_{n}": as_array(x) for n, (own, x) in enumerate(flat_results(returned))}
        recording.add(given, results, forms, (before, _attributes(module)))
        return returned

    return module, name, listening


def _described(signature: inspect.Signature, passed: dict[str, Any]) -> tuple[list[Argument], Arrays]:
    """Defaults too, since another call may pass something in their place."""
    forms, arrays = [], {}
    for name, parameter in signature.parameters.items():
        nothing = {parameter.VAR_POSITIONAL: (), parameter.VAR_KEYWORD: {}}.get(parameter.kind)
        default = nothing if isinstance(parameter.default, torch.Tensor | type) else parameter.default
        form, own = described(name, passed.get(name, default))
        forms.append(form)
        arrays |= own
    return forms, arrays


def _is_training(module: nn.Module) -> bool:
    """In a way that changes its results. Many a module that has no use for `eval` is left in training mode."""
    return any(
        part.training and (getattr(part, "track_running_stats", False) or _has_dropout(part) or _reads_mode(type(part)))
        for part in module.modules()
    )


def _has_dropout(part: nn.Module) -> bool:
    """On a GPU, it leaves no trace in the CPU's random numbers."""
    rate = getattr(part, "p" if "Dropout" in type(part).__name__ else "dropout", 0)
    return isinstance(rate, float) and rate > 0


def _reads_mode(cls: type) -> bool:
    methods = [x for base in cls.__mro__ if not base.__module__.startswith("torch.") for x in vars(base).values()]
    return any("training" in x.__code__.co_names for x in map(inspect.unwrap, filter(inspect.isfunction, methods)))


def _is_precise(tensor: torch.Tensor) -> bool:
    """A GPU multiplies float32 in TF32."""
    return tensor.is_cpu and tensor.dtype not in (torch.float16, torch.bfloat16)


def _attributes(module: nn.Module) -> Digests:
    """PyTorch's own layers keep no state, though a BatchNorm that is training changes its buffers."""
    found: Digests = {}
    for path, part in module.named_modules():
        if isinstance(part, torch.jit.ScriptModule):
            own = {name: getattr(part, name) for name in part._concrete_type.get_attributes()}
        elif not type(part).__module__.startswith("torch."):
            own = vars(part) | part._buffers
        else:
            continue
        for name in own.keys() - EVERY_MODULES_OWN - set(part._parameters.keys()):
            found |= _digests(own[name], f"{path}.{name}")
    return found


def _digests(value: Any, name: str, depth: int = 4) -> Digests:
    if isinstance(value, torch.Tensor):
        is_weight = (value.requires_grad and value.is_leaf) or nn.parameter.is_lazy(value)
        return {} if is_weight or value.layout != torch.strided else digests({name: as_array(value)})
    if isinstance(value, np.ndarray | np.generic):
        return {} if value.dtype.kind not in "biufc" else digests({name: np.asarray(value)})
    if isinstance(value, int | float | str | Enum):
        return {name: hash(repr(value))} if value else {}
    if isinstance(value, dict | list | tuple | deque) and len(value) > _MOST_ITEMS:
        last = value[-1] if isinstance(value, list | deque) else None
        return {name: len(value)} | _digests(last, f"{name}.last", 0)
    items = dict(enumerate(value)) if isinstance(value, deque) else children(value) if depth else None
    # An object may be a whole trainer, so only its own attributes count.
    depth = min(depth - 1, 1) if is_record(type(value)) else depth - 1
    return {k: x for key, item in (items or {}).items() for k, x in _digests(item, f"{name}.{key}", depth).items()}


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

    with ExitStack() as hooks:
        for layer in module.modules():
            if not isinstance(layer, torch.jit.ScriptModule):
                hooks.enter_context(layer.register_forward_pre_hook(look))
        yield seen


def _batch_axes(inputs: Arrays, batch: Batch) -> dict[str, int]:
    first = next((x for x in inputs.values() if x.ndim), np.zeros(()))
    # A batch of 1 may be folded together with another axis, such as frequency, which is then no batch.
    if batch.rows == 1 or batch.rows not in first.shape[:2] or first.shape[0] == 1:
        return {}
    return {name: axis for name, x in inputs.items() if (axis := likeliest_axis(x.shape, *batch))}
