"""Stand-ins for the functions that the user's code calls and that no torch function mode sees."""

import copy
import dataclasses
import typing
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint

from deploykit.frontends.pytorch import packing
from deploykit.frontends.pytorch.capture.branching.lifting import for_each_case, with_keys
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
from deploykit.frontends.pytorch.capture.python.arrays import Array, from_numpy
from deploykit.frontends.pytorch.capture.python.sequences import SEQUENCES, listed
from deploykit.frontends.pytorch.capture.rewriting.following import always_followed
from deploykit.frontends.pytorch.capture.tracing.conditions import require
from deploykit.frontends.pytorch.capture.tracing.recording import recording, refusal
from deploykit.frontends.pytorch.capture.values.choices import Choice, Undefined, cases_of
from deploykit.frontends.pytorch.capture.values.items import Item
from deploykit.frontends.pytorch.capture.values.stamps import stamped
from deploykit.frontends.pytorch.capture.values.symbolic_lists import SymbolicList
from deploykit.frontends.pytorch.internals import ASSERTIONS, FakeTensor, buffers_of, tree_leaves
from deploykit.frontends.pytorch.variables import MISSING, SYMBOLIC, Snapshot, like_tuple

_MODES = torch.autocast, torch.cuda.amp.autocast, torch.cpu.amp.autocast, torch.inference_mode


def _checkpoint(function: Callable[..., Any], *args: Any, use_reentrant: Any = None, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _register_buffer(module: nn.Module, name: str, *args: Any, **kwargs: Any) -> None:
    with_keys(module, [name], lambda: nn.Module.register_buffer(module, name, *args, **kwargs))


def _converted(module: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
    """`to`, which nearly always asks for what the module is already."""
    given = [getattr(x, "dtype", x) for x in (*args, *kwargs.values())]
    buffers = [x for each in module.modules() for x in buffers_of(each).values()]
    cases = [x for each in (*module.parameters(), *buffers) for _, x in cases_of(each)]
    held = {x.dtype for x in cases if isinstance(x, Tensor) and x.is_floating_point()}
    if any(isinstance(dtype, torch.dtype) and held - {dtype} for dtype in given):
        raise refusal("changes the type of a module's weights during a call. Do that in the constructor.")
    return module


def _copy(value: Any) -> Any:
    if isinstance(value, nn.Module):  # whose copy would run the original's `forward`
        raise refusal("makes a shallow copy of a module. Use `copy.deepcopy`.")
    if isinstance(value, Array):
        return value.copy()
    return value.detach() if isinstance(value, Tensor) else copy.copy(value)


def _deepcopy(value: Any, *memo: Any) -> Any:
    current, copies, bases = recording(), {id(MISSING): MISSING}, dict[int, Tensor]()

    def note(part: Any) -> None:
        if id(part) in copies:
            return
        if isinstance(part, Choice):
            for leaf in tree_leaves([each for _, each in part._cases()]):
                note(leaf)
        elif isinstance(part, Tensor):  # the copies of two views share their memory too
            copies[id(part)] = clone = part.clone()
            current.may_alias(clone, bases.setdefault(current.constants.key(part), clone))
        elif isinstance(part, SymbolicList) and (item := Item.of([part])):
            copies[id(part)] = stamped(item.run([x.clone() for x in item.stacks([part])], part.length), part.peaks)
        elif isinstance(part, (Undefined, *SYMBOLIC)):
            copies[id(part)] = part

    for leaf in tree_leaves([list(each.values()) for each in Snapshot([("", [value])]).contents.values()]):
        note(leaf)
    return copy.deepcopy(value, copies)


def _as_plain(of_fields: Callable[[list[tuple[str, Any]]], Any], value: Any) -> Any:
    """`asdict` and `astuple`. Their own would not look into a field whose kind a branch decides."""
    convert = partial(_as_plain, of_fields)
    if isinstance(value, Choice):
        return for_each_case(value, convert)
    if dataclasses.is_dataclass(type(value)):
        return of_fields([(field.name, convert(getattr(value, field.name))) for field in dataclasses.fields(value)])
    if isinstance(value, tuple):
        return like_tuple(value, _each(convert, value))
    if isinstance(value, dict):
        return type(value)({key: convert(item) for key, item in value.items()})
    return type(value)(_each(convert, value)) if isinstance(value, list) else _deepcopy(value)


@always_followed
def _each(convert: Callable[[Any], Any], items: Any) -> list[Any]:
    return [convert(item) for item in items]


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
    copy.copy: _copy,
    copy.deepcopy: _deepcopy,
    dataclasses.asdict: lambda record, *, dict_factory=dict: _as_plain(dict_factory, record),
    dataclasses.astuple: lambda record, *, tuple_factory=tuple: _as_plain(
        lambda fields: tuple_factory([value for _, value in fields]), record
    ),
    dataclasses.fields: lambda record: dataclasses.fields(record),
    dataclasses.is_dataclass: lambda value: dataclasses.is_dataclass(value),
    typing.cast: lambda kind, value: value,
    dataclasses.replace: lambda record, /, **changes: dataclasses.replace(record, **changes),
    checkpoint: always_followed(_checkpoint),
    FakeTensor.tolist: Tensor.tolist,  # its own would go through the items one by one
    **dict.fromkeys([nn.Module.cuda, nn.Module.cpu], lambda module, *args, **kwargs: module),
    nn.Module.float: lambda module: _converted(module, torch.float32),
    nn.Module.double: lambda module: _converted(module, torch.float64),
    nn.Module.half: lambda module: _converted(module, torch.float16),
    **dict.fromkeys([nn.Module.to, nn.Module.type], _converted),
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
