"""`squeeze` keeps a dynamic dimension that is 1, where PyTorch drops it and so renumbers the other axes.

Most uses come out the same. One that would then take another axis becomes a check that the dimension is not 1.
"""

import re
from typing import Any

import numpy as np
from torch import Tensor

from deploykit.frontends.pytorch.capture.tracing.conditions import require
from deploykit.frontends.pytorch.capture.tracing.recording import recording, users_line
from deploykit.symbolic.dims import Dim

_NAME_AN_AXIS = re.compile(  # as their second argument
    r"(a|arg|cum)?(max|min)|(cum)?(sum|prod)|(arg)?sort|(log_)?softmax|(con)?cat(enate)?|all|any|count_nonzero|flip|"
    r"gather|(index_)?select|logsumexp|mean|median|narrow|size|std|unbind|var"
)
_DOUBT = "also drops a dynamic dimension when that is 1, and so renumbers the axes. Name the axis to squeeze."
_SET_THE_RANK = ("view", "view_as", "reshape", "reshape_as", "expand", "expand_as", "flatten")


class Squeezes:
    def __init__(self) -> None:
        self._kept: dict[int, tuple[Tensor, set[Dim], str]] = {}  # each tensor, with those dimensions and the line

    def note_query(self, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        """Code that asks for the rank sees to it itself."""
        if name == "size" and (args[1:] or kwargs):
            self.check(name, args, kwargs, args[:1])
        elif name not in ("numel", "nelement"):
            self._kept.pop(id(args[0]), None)

    def check(self, name: str, args: Any, kwargs: dict[str, Any], operands: list[Any]) -> None:
        current = recording()
        for x, doubtful, line in [self._kept[id(x)] for x in operands if id(x) in self._kept]:
            named = _named_axes(name, args, kwargs)
            for axis, size in enumerate(current.sizes.shape(x)):
                # From the other end an axis keeps its number, and one that is no longer there is an error.
                if size in doubtful and any(axis <= n < x.dim() - 1 or -x.dim() < n <= axis - x.dim() for n in named):
                    current.doubts.append((line, _DOUBT))
                    require(current.sizes.number(size) != 1)

    def note_call(self, name: str, args: Any, kwargs: dict[str, Any], operands: list[Any], result: Any) -> None:
        if not isinstance(result, Tensor) or name in _SET_THE_RANK or not (name == "squeeze" or self._kept):
            return
        sizes, known = recording().sizes, [self._kept[id(x)] for x in operands if id(x) in self._kept]
        doubtful, line = set[Dim]().union(*(each for _, each, _ in known)), known[0][2] if known else users_line()
        for other in operands if known else ():  # broadcasting gives the axis back
            if isinstance(other, Tensor) and id(other) not in self._kept and other.dim() == result.dim():
                doubtful -= set(sizes.shape(other))
        if name == "squeeze":
            shape, named = sizes.shape(operands[0]), args[1:] or kwargs.get("dim", range(operands[0].dim()))
            doubtful |= {shape[axis] for axis in np.ravel(named) if shape}
        if doubtful := {n for n in sizes.shape(result) if n in doubtful and not isinstance(n, int)}:
            self._kept[id(result)] = result, set(doubtful), line


def _named_axes(name: str, args: Any, kwargs: dict[str, Any]) -> list[int]:
    if name in ("__getitem__", "__setitem__"):
        parts = [x for x in (args[1] if isinstance(args[1], tuple) else [args[1]]) if x is not None]
        front = next((place for place, x in enumerate(parts) if x is ...), len(parts))
        taking = [n for n, x in enumerate(parts) if not (x is ... or (isinstance(x, slice) and x == slice(None)))]
        return [place if place < front else place - len(parts) for place in taking]
    given = kwargs.get("dim", kwargs.get("axis", args[1] if args[1:] and _NAME_AN_AXIS.fullmatch(name) else None))
    axes = given if isinstance(given, tuple | list) else [given]
    return [axis for axis in axes if isinstance(axis, int)] if name not in ("squeeze", "unsqueeze", "stack") else []
