"""Stand-ins for the functions that the user's code calls and that no torch function mode sees."""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint

from deploykit.frontends.pytorch import packing
from deploykit.frontends.pytorch.capture.branching.lifting import with_keys
from deploykit.frontends.pytorch.capture.operators import ragged, recurrent
from deploykit.frontends.pytorch.capture.operators.higher_order import HIGHER_ORDER
from deploykit.frontends.pytorch.capture.operators.tensors import TENSOR_TYPES, constructed
from deploykit.frontends.pytorch.capture.python import (
    array_functions,
    lists,
    mathematics,
    objects,
    queues,
    searching,
    sets,
)
from deploykit.frontends.pytorch.capture.python.arrays import from_numpy
from deploykit.frontends.pytorch.capture.python.sequences import SEQUENCES, listed
from deploykit.frontends.pytorch.capture.rewriting.following import always_followed
from deploykit.frontends.pytorch.capture.tracing.conditions import require
from deploykit.frontends.pytorch.capture.tracing.recording import refusal
from deploykit.frontends.pytorch.internals import ASSERTIONS, FakeTensor, tree_leaves
from deploykit.frontends.pytorch.variables import SYMBOLIC, Snapshot

_MODES = torch.autocast, torch.cuda.amp.autocast, torch.cpu.amp.autocast, torch.inference_mode


def _checkpoint(function: Callable[..., Any], *args: Any, use_reentrant: Any = None, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _register_buffer(module: nn.Module, name: str, *args: Any, **kwargs: Any) -> None:
    with_keys(module, [name], lambda: nn.Module.register_buffer(module, name, *args, **kwargs))


def _converted(module: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
    """`to`, which nearly always asks for what the module is already."""
    given = [getattr(x, "dtype", x) for x in (*args, *kwargs.values())]
    held = {x.dtype for x in (*module.parameters(), *module.buffers()) if x.is_floating_point()}
    if any(isinstance(dtype, torch.dtype) and held - {dtype} for dtype in given):
        raise refusal("changes the type of a module's weights during a call. Do that in the constructor.")
    return module


def _deepcopy(value: Any, *memo: Any) -> Any:
    slots = Snapshot([("", [value])]).contents.values()
    parts = tree_leaves([list(each.values()) for each in slots])
    copies = {id(x): x.clone() if isinstance(x, Tensor) else x for x in parts if isinstance(x, (Tensor, *SYMBOLIC))}
    return copy.deepcopy(value, copies)


def _as_plain(convert: Callable[..., Any], record: Any, **options: Any) -> Any:
    """They make a deep copy of each field."""
    with patch.object(dataclasses, "copy", SimpleNamespace(deepcopy=_deepcopy)):
        return convert(record, **options)


_LIBRARY: dict[Any, Callable[..., Any]] = {
    **SEQUENCES,
    **array_functions.FUNCTIONS,
    **mathematics.FUNCTIONS,
    **queues.FUNCTIONS,
    **searching.FUNCTIONS,
    **sets.FUNCTIONS,
    **{kind: partial(constructed, dtype) for kind, dtype in TENSOR_TYPES.items()},
    **{kind.forward: partial(recurrent.layer, kind.forward) for kind in (nn.RNN, nn.GRU, nn.LSTM)},
    **objects.FUNCTIONS,
    **dict.fromkeys(ASSERTIONS, lambda holds, *message: require(holds)),
    deque: lambda iterable=(), maxlen=None: lists.made_deque(listed(iterable), maxlen),
    copy.copy: lambda value: value.detach() if isinstance(value, Tensor) else copy.copy(value),
    copy.deepcopy: _deepcopy,
    dataclasses.asdict: partial(_as_plain, dataclasses.asdict),
    dataclasses.astuple: partial(_as_plain, dataclasses.astuple),
    dataclasses.replace: lambda record, /, **changes: dataclasses.replace(record, **changes),
    checkpoint: always_followed(_checkpoint),
    FakeTensor.tolist: Tensor.tolist,  # its own would go through the items one by one
    **dict.fromkeys([nn.Module.cuda, nn.Module.cpu], lambda module, *args, **kwargs: module),
    nn.Module.float: lambda module: _converted(module, torch.float32),
    nn.Module.to: _converted,
    nn.Module.register_buffer: _register_buffer,
    nn.Parameter: lambda data, requires_grad=True: data,
    rnn.pack_padded_sequence: packing.pack,
    rnn.pad_sequence: ragged.pad_sequence,
    rnn.pad_packed_sequence: recurrent.unpack,
    torch.autograd.Variable: lambda data, *args, **kwargs: data,
    **dict.fromkeys([torch.split, Tensor.split], ragged.split),
    torch.cond: HIGHER_ORDER["cond"],
    torch.while_loop: HIGHER_ORDER["while_loop"],
    torch.from_numpy: from_numpy,
    **dict.fromkeys(_MODES, lambda *args, **kwargs: nullcontext()),
    # Code that asks this would take a path meant for another exporter, and not the one that it is checked against.
    **dict.fromkeys([torch.compiler.is_compiling, torch.compiler.is_exporting], lambda: False),
}
LIBRARY = {id(function): stand_in for function, stand_in in _LIBRARY.items()}
