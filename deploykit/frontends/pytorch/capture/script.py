"""Run a TorchScript method from its graph, so that it is captured as Python is."""

import math
import operator
import re
from collections import ChainMap
from collections.abc import Callable, MutableMapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from deploykit.frontends.pytorch.capture import runtime
from deploykit.frontends.pytorch.capture.branching.branches import branch, models_own
from deploykit.frontends.pytorch.capture.branching.lifting import lifted, lifted_through_lists
from deploykit.frontends.pytorch.capture.calls import callee
from deploykit.frontends.pytorch.capture.tracing.conditions import truth
from deploykit.frontends.pytorch.capture.tracing.recording import NUMBERS, as_tensor, recording, refusal
from deploykit.frontends.pytorch.capture.tracing.sizes import both, either
from deploykit.frontends.pytorch.capture.values.choices import UNUSED
from deploykit.frontends.pytorch.internals import schema_of
from deploykit.frontends.pytorch.tables import attributes_of
from deploykit.symbolic.dims import UNBOUNDED

Values = MutableMapping[int, Any]  # by each value's number in the graph
_DTYPES = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.float32, torch.float64]
_DTYPES += [torch.complex32, torch.complex64, torch.complex128, torch.bool]


_STORING = (
    "append",
    "unchecked_cast",
    "ListConstruct",
    "TupleConstruct",
    "DictConstruct",
)  # they take a Choice as it is


def interpreted(function: Any) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        current, graph, parameters = recording(), function.inlined_graph, function.schema.arguments
        if isinstance(function, torch.ScriptMethod):
            args = (next(m for m in current.modules if getattr(m, "_c", None) == function.owner), *args)
        rest = [kwargs.get(each.name, each.default_value) for each in parameters[len(args) :]]
        outer = current.module, current.script_line
        (result,) = _block(graph, [*args, *rest], {})
        current.module, current.script_line = outer
        return result

    return run


def _block(block: Any, arguments: list[Any], outer: Values) -> list[Any]:
    values = ChainMap(dict(zip((x.unique() for x in block.inputs()), arguments, strict=True)), outer)
    for node in block.nodes():
        _locate(node)
        results = _node(node, [values[x.unique()] for x in node.inputs()], values)
        is_many = node.outputsSize() != 1 or node.kind() in ("prim::If", "prim::Loop") or "Unpack" in node.kind()
        if node.outputsSize():
            values.update(zip((x.unique() for x in node.outputs()), results if is_many else [results], strict=True))
    return [values[x.unique()] for x in block.outputs()]


def _locate(node: Any) -> None:
    if found := re.search(r'File "(.*)", line (\d+)[^\0]*?\n(.*)\n *~+ <--- HERE', node.sourceRange()):
        recording().script_line = f"{found[1]}:{found[2]}: `{found[3].strip()}`"


def _node(node: Any, operands: list[Any], values: Values) -> Any:
    name = node.kind().partition("::")[2]
    match name:
        case "Constant":
            return None if "Function" in str(node.output().type().kind()) else node.output().toIValue()
        case "GetAttr":
            value = getattr(operands[0], node.s("name"))
            if isinstance(value, Tensor | list) and operands[0] in recording().modules:
                recording().module = recording().modules[operands[0]]
            return value
        case "SetAttr":
            attributes_of(operands[0])[node.s("name")] = operands[1]
            return None
        case "If":
            return _branch(node, operands[0], values)
        case "Loop":
            return _loop(node, operands, values)
    if name in _ANY or (name in _PLAIN and not re.search(r"Tensor(\(.*?\))? \w+[,)]", node.schema())):
        return (_ANY | _PLAIN)[name](*operands) if name in _STORING else lifted((_ANY | _PLAIN)[name], *operands)
    # A trace holds sizes in tensors. Here they have stayed numbers.
    if name in _PLAIN and isinstance(operands[0], NUMBERS) and all(map(_is_number, operands)):
        return _of_sizes(name, *map(_constant, operands))
    return lifted_through_lists(partial(_operator, node, name), operands)


def _branch(node: Any, condition: Any, values: Values) -> list[Any]:
    then, otherwise = node.blocks()
    results: list[Any] = []
    lists = _lists(values)
    with recording().scope(lambda: (results, lists)):
        sides = branch(condition)
        with sides:
            results = _block(then, [], values) if sides.then() else results
        with sides:
            results = _block(otherwise, [], values) if sides.otherwise() else results
        sides.merge()
    return results


def _loop(node: Any, operands: list[Any], values: Values) -> list[Any]:
    (body,), (count, starts, *carried), lists = node.blocks(), operands, _lists(values)
    going, done = True, 0

    def scope() -> Any:
        return starts, going, done, carried, lists

    with recording().scope(scope):
        if isinstance(count, int) and count >= UNBOUNDED:  # a `while`
            for _ in runtime.repeats(lambda: scope()[0], ""):
                (starts, *carried), done = _block(body, [done, *carried], values), done + 1
        else:
            for index in runtime.iterations(callee(range)(count), "going"):
                going, *carried = _block(body, [index, *carried], values)
    return carried


def _lists(values: Values) -> list[Any]:
    """A block can change nothing else that was made outside it."""
    return list({id(x): x for x in values.values() if isinstance(x, list | dict)}.values())


def _operator(node: Any, name: str, operands: list[Any]) -> Any:
    found = re.match(r"aten::\w+(?:\.(\w+))?\(", node.schema())
    if not found:
        raise refusal(f"uses TorchScript's {node.kind()}. Export its Python class, with this file as `weights`.")
    function = getattr(getattr(torch.ops.aten, name), found[1] or "default")
    args, kwargs = [], {}
    for parameter, value in zip(schema_of(function).arguments, operands, strict=True):
        if parameter.name == "dtype" and isinstance(value, int):
            value = _DTYPES[value]
        elif str(parameter.type) == "Tensor" and isinstance(value, NUMBERS):
            value = as_tensor(value)
        if not parameter.kwarg_only:
            args.append(value)
        elif value is not None and parameter.name not in ("layout", "memory_format", "requires_grad"):
            kwargs[parameter.name] = value
    if name in _BY_PYTHON:
        return _BY_PYTHON[name](*args, **kwargs)
    result = function(*args, **kwargs)
    return list(result) if str(node.schema()).endswith("[]") else result


def _of_sizes(name: str, a: Any, b: Any = None, extra: Any = 1) -> Any:
    if name == "div":
        return a / b if extra in (1, None) else a // b
    return _PLAIN[name](*[a] if b is None else [a, b * extra if name in ("add", "sub") else b])


def _is_number(x: Any) -> bool:
    return not isinstance(x, Tensor) or (x.dim() == 0 and recording().constants.is_known(x))


def _constant(x: Any) -> Any:
    return x.item() if isinstance(x, Tensor) else x


def _raise(message: str, *_: Any) -> None:
    raise models_own(RuntimeError(message))


def _append(items: list[Any], item: Any) -> list[Any]:
    callee(items.append)(item)
    return items


def _add_in_place(items: Any, more: Any, *rest: Any) -> Any:
    return operator.iadd(items, more) if isinstance(items, list) else items.add_(more, alpha=rest[0] if rest else 1)


def _set_item(items: Any, index: Any, item: Any) -> Any:
    runtime.indexable(items)[index] = item
    return items


def _stft(x: Tensor, n_fft: int, hop: Any, width: Any, window: Any, *rest: Any) -> Any:
    """One of its two forms has the centring already done."""
    centring = () if isinstance(rest[1], str) else (False, "reflect")
    return torch.stft(x, n_fft, hop, width, window, *centring, *rest[: 5 - len(centring)])


def _python(function: Any) -> Callable[..., Any]:
    return lambda *args: callee(function)(*args)


def _get_item(items: Any, index: Any) -> Any:
    return runtime.indexable(items)[index]


_BY_PYTHON: dict[str, Callable[..., Any]] = {
    "split": lambda x, size, dim: list(x.split(size, dim)),
    "stft": _stft,
    "tensor": torch.tensor,
    **{name: partial(lambda name, x, *args: list(getattr(x, name)(*args)), name) for name in ("unbind", "chunk")},
    **{name: getattr(torch, name) for name in ("cat", "stack", "view_as_real", "istft")},
    "index": lambda x, indices: x[tuple(slice(None) if index is None else index for index in indices)],
}
# By the node's kind, whatever its operands are.
_ANY: dict[str, Callable[..., Any]] = {
    "__is__": operator.is_,
    "__isnot__": operator.is_not,
    "__not__": runtime.negated,
    "__contains__": lambda items, item: runtime.contained(item, items),
    "__range_length": lambda *bounds: callee(len)(callee(range)(*bounds)),
    "__derive_index": lambda index, start, step: start + index * step,
    "_set_item": _set_item,
    "add_": _add_in_place,
    "append": _append,
    "extend": list.extend,
    "insert": lambda items, index, item: callee(items.insert)(index, item),
    "pop": lambda items, index: callee(items.pop)(index),
    "reverse": lambda items: callee(items.reverse)(),
    "format": lambda text, *parts: text,
    "size": lambda x, *axis: x.size(*axis) if axis else list(x.shape),
    "dtype": lambda x: _DTYPES.index(x.dtype),
    "is_scripting": lambda: True,
    "tolist": lambda x, *_: x.tolist(),
    "Bool": truth,
    "DictConstruct": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    "ListConstruct": lambda *items: list(items),
    "TupleConstruct": lambda *items: items,
    "RaiseException": _raise,
    "Uninitialized": lambda: UNUSED,
    **{name: operator.methodcaller(name) for name in ("dim", "numel", "item", "is_floating_point", "keys", "values")},
    **{name: operator.attrgetter(name) for name in ("data", "device", "is_cuda", "is_nested", "requires_grad")},
    **{name: _python(builtin) for name, builtin in (("len", len), ("list", list), ("Int", int), ("Float", float))},
    **dict.fromkeys(["__getitem__", "TupleIndex"], _get_item),
    **dict.fromkeys(["IntImplicit", "FloatImplicit", "ScalarImplicit"], _constant),
    **dict.fromkeys(["ListUnpack", "TupleUnpack", "NumToTensor", "unchecked_cast", "_unwrap_optional"], lambda x: x),
    **dict.fromkeys(["Print", "warn", "Enter", "Exit"], lambda *_: None),
}
# The same, of numbers and lists.
_PLAIN: dict[str, Callable[..., Any]] = {
    "__and__": both,
    "__or__": either,
    "div": operator.truediv,
    "eq": runtime.equal,
    "ne": runtime.unequal,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "slice": lambda items, start, end, step: _get_item(items, slice(start, None if end == 2**63 - 1 else end, step)),
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "pow", "floordiv")},
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
    **{name: _python(getattr(math, name)) for name in ("ceil", "floor", "sqrt", "log", "exp")},
    **{builtin.__name__: _python(builtin) for builtin in (min, max, sum, round)},
}
