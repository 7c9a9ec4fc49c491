"""Catch what tracing would silently bake in: Python code that reads a tensor's value or a run-time size.

While a method is traced, sizes are tensors too. `Watch` follows which tensors come from the inputs' values and which
from sizes, and sees each one that turns into a Python value. A size is a run-time one if two traces differ in it.
"""

import ast
import inspect
import linecache
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from deploykit.errors import DeploykitError
from deploykit.frontends.pytorch.user_code import is_users

_SIZE_QUERIES = {"size", "shape", "numel", "nelement", "__len__"}
_TO_PYTHON = {"__bool__", "__int__", "__index__", "__float__", "__array__", "__contains__", "item", "tolist", "numpy"}
_TO_PYTHON |= {"equal", "allclose", "is_nonzero", "tensor", "new_tensor"}
_SPLITS = {"unbind", "split", "chunk", "tensor_split", "split_with_sizes"}
_EQUALITIES = {"eq", "ne", "__eq__", "__ne__"}
_DISPATCHERS = ("_tensor.py", "overrides.py", "functional.py")
VALUES = -1  # among a tensor's origins, which are otherwise the sizes that it was computed from


@dataclass(frozen=True)
class Reading:
    """Sizes that reached Python at a line of the user's code."""

    file: str
    line: int
    sizes: frozenset[int]

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: `{linecache.getline(self.file, self.line).strip()}`"


class Watch(TorchFunctionMode):
    """Given the readings of an `earlier` trace, at another value of `size`, it refuses the first that differs."""

    def __init__(self, earlier: list[Reading] | None = None, size: str = "") -> None:
        super().__init__()
        self.readings: list[Reading] = []
        self._earlier, self._size = earlier, size
        self._origins: dict[int, tuple[torch.Tensor, frozenset[int]]] = {}

    def start(self, inputs: Iterable[torch.Tensor]) -> None:
        self._follow(inputs, frozenset([VALUES]))
        self.__enter__()

    def stop(self) -> None:
        self.__exit__(None, None, None)

    def _follow(self, tensors: Iterable[torch.Tensor], origins: frozenset[int]) -> None:
        for tensor in tensors:
            self._origins[id(tensor)] = tensor, origins  # held, so that its id is not used again

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = _name(function)
        operands = [self._origins_of(tensor) for tensor in _tensors([args, kwargs])]
        origins = frozenset().union(*operands)
        if name in _TO_PYTHON and origins:
            self._read(origins)
        result = function(*args, **kwargs or {})
        if name in _SIZE_QUERIES:
            for size in _tensors(result):
                self._follow([size], frozenset([int(size)]))
            return result
        if name in _SPLITS:
            self._read(frozenset([len(result)]))
        if name in _EQUALITIES and _are_one_size(args, operands):
            return result
        if origins:
            self._follow(_tensors(args[0] if name == "__setitem__" else result), origins)
        return result

    def _origins_of(self, tensor: torch.Tensor) -> frozenset[int]:
        return self._origins.get(id(tensor), (tensor, frozenset()))[1]

    def _read(self, origins: frozenset[int]) -> None:
        frame = inspect.currentframe()
        while frame and (frame.f_code.co_filename == __file__ or _only_dispatches(frame.f_code.co_filename)):
            frame = frame.f_back
        # PyTorch's own layers read sizes only to check them.
        if not frame or not is_users(frame.f_code.co_filename) or _is_guard(frame.f_code.co_filename, frame.f_lineno):
            return
        reading = Reading(frame.f_code.co_filename, frame.f_lineno, origins)
        if VALUES in origins:
            raise DeploykitError(
                f"{reading} reads a tensor's value in Python, and tracing would keep the example's for ever."
            )
        if self._earlier is not None and self._earlier[len(self.readings) :][:1] != [reading]:
            raise DeploykitError(
                f"{reading} reads the run-time size {self._size} in Python, and tracing would fix it for ever."
            )
        self.readings.append(reading)


def _name(function: Any) -> str:
    """A property, such as `shape`, arrives as its getter."""
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", "") if name == "__get__" else name


def _tensors(tree: Any) -> Iterator[torch.Tensor]:
    if isinstance(tree, torch.Tensor):
        yield tree
    elif isinstance(tree, slice):
        yield from _tensors([tree.start, tree.stop, tree.step])
    elif isinstance(tree, tuple | list | dict):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from _tensors(item)


def _are_one_size(arguments: Any, origins: list[frozenset[int]]) -> bool:
    """As in `if h.size(1) != x.size(0)`. Should they differ in another trace, that one is refused."""
    same_origin = len(origins) == 2 and origins[0] == origins[1] and VALUES not in origins[0]
    return same_origin and len(arguments) == 2 and torch.equal(*arguments)


def _only_dispatches(file: str) -> bool:
    return not is_users(file) and file.endswith(_DISPATCHERS) and not file.endswith("nn/functional.py")


def _is_guard(file: str, line: int) -> bool:
    linecache.checkcache(file)
    return line in _guard_lines("".join(linecache.getlines(file)))


@lru_cache(16)
def _guard_lines(code: str) -> set[int]:
    """Those in the test of an `assert`, or of an `if` that raises. Neither changes a result."""
    lines: set[int] = set()
    with suppress(SyntaxError):
        for node in ast.walk(ast.parse(code)):
            if isinstance(node, ast.Assert) or (isinstance(node, ast.If) and isinstance(node.body[-1], ast.Raise)):
                lines.update(range(node.lineno, (node.test.end_lineno or 0) + 1))
    return lines
