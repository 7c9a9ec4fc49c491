"""See each call of a module as it happens, for `deploykit.record`."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from deploykit.errors import DeploykitError
from deploykit.frontends.pytorch.binding import flattened, signature_of
from deploykit.frontends.pytorch.loading import Network, unwrapped
from deploykit.samples import Arrays
from deploykit.samples.items import as_array
from deploykit.samples.recording import Call, Digests, Recording, digests

_TENSORS = (torch.Tensor, np.ndarray)
_EVERY_MODULES_OWN = set(vars(nn.Module()))


def listener(live: Any, recording: Recording) -> tuple[nn.Module, str, Callable[..., Any]]:
    """The module, the name of its method, and what to call in that method's place."""
    module, name = (live, "forward") if isinstance(live, nn.Module) else (getattr(live, "__self__", None), "")
    if not isinstance(module, nn.Module):
        raise DeploykitError(
            f"a {type(live).__name__} cannot be recorded. Give an nn.Module, a method of one, or an InferenceSession."
        )
    name = name or live.__name__
    method, signature = getattr(module, name), signature_of(Network(unwrapped(module), name, []))

    def listening(*arguments: Any, **keywords: Any) -> Any:
        given = signature.bind(*arguments, **keywords).arguments
        inputs = {name: as_array(x).copy() for name, x in flattened(dict(given), _TENSORS)}
        before = _attributes(module)
        with ExitStack() as stack:
            if not recording:
                stack.enter_context(_finding_batch(module, inputs, recording))
            returned = method(*arguments, **keywords)
        outputs = {own or f"output_{n}": as_array(x) for n, (own, x) in enumerate(flattened(returned, torch.Tensor))}
        recording.add(inputs, Call(digests(inputs), digests(outputs), before, _attributes(module)))
        return returned

    return module, name, listening


def _attributes(module: nn.Module) -> Digests:
    """PyTorch's own layers keep no state, though a BatchNorm that is training changes its buffers."""
    found: Arrays = {}
    for path, part in module.named_modules():
        if isinstance(part, torch.jit.ScriptModule):
            own = {name: getattr(part, name) for name in part._concrete_type.get_attributes()}
        elif not type(part).__module__.startswith("torch."):
            own = {name: x for name, x in vars(part).items() if name not in _EVERY_MODULES_OWN} | part._buffers
        else:
            continue
        tensors = flattened({name: x for name, x in own.items() if name not in part._parameters}, torch.Tensor, path)
        found |= {name: as_array(x) for name, x in tensors if not (x.requires_grad and x.is_leaf)}
    return digests(found)


@contextmanager
def _finding_batch(module: nn.Module, inputs: Arrays, recording: Recording) -> Iterator[None]:
    """The batch is that of the first recurrent layer, or of the first layer that is called step after step."""
    seen: list[tuple[int, bool]] = []  # a batch's size, and whether the layer takes time first
    calls = Counter[nn.Module]()

    def look(layer: nn.Module, arguments: tuple[Any, ...]) -> None:
        calls[layer] += 1
        x = arguments[0] if arguments else None
        if isinstance(x, PackedSequence):
            seen.append((int(x.batch_sizes[0]), False))
        elif isinstance(layer, nn.RNNBase) and isinstance(x, torch.Tensor):
            seen.append((x.shape[not layer.batch_first] if x.ndim == 3 else 1, not layer.batch_first))
        elif isinstance(x, torch.Tensor) and x.ndim > 1 and (calls[layer] > 1 or isinstance(layer, nn.RNNCellBase)):
            seen.append((len(x), False))

    with ExitStack() as hooks:
        for layer in module.modules():
            if not isinstance(layer, torch.jit.ScriptModule):
                hooks.enter_context(layer.register_forward_pre_hook(look))
        yield
    rows, time_first = seen[0] if seen else (1, False)
    first = next(iter(inputs.values()), np.zeros(()))
    # A batch of 1 may be folded together with another axis, such as frequency, which is then no batch.
    if rows > 1 and rows in first.shape[:2] and first.shape[0] > 1:
        for name, x in inputs.items():
            if axes := [axis - x.ndim for axis, length in enumerate(x.shape[:2]) if length == rows]:
                recording.batch_axes[name] = axes[-1] if time_first and x.ndim > 2 else axes[0]
