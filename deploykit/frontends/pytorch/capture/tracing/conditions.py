"""Conditions that may only be known at run time, and the checks that give a call its error status."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor

from deploykit.frontends.pytorch.capture.tracing.recording import recording, users_line
from deploykit.frontends.pytorch.capture.tracing.sizes import both, either
from deploykit.frontends.pytorch.events import Number
from deploykit.frontends.pytorch.tables import SEQUENCES, is_record_class
from deploykit.frontends.pytorch.variables import MISSING, StandIn, is_stretch, may_be_missing


def truth(value: Any) -> Any:
    """A bool if it is known now, or else a SymBool."""
    current = recording()
    if isinstance(value, StandIn):
        value = reduce(either, [both(holds, truth(each)) for holds, each in value._cases()], False)
    elif isinstance(value, Tensor):
        value = (value if value.dtype == torch.bool else value != 0).item()
    elif isinstance(value, (tuple, *SEQUENCES)) and value and all(map(is_stretch, value)):
        value = current.sizes.number(sum(each.length for each in value)) > 0
    elif isinstance(value, dict) and value and all(map(may_be_missing, value.values())):
        cases = [case for item in value.values() for case in item._cases()]
        value = reduce(either, [holds for holds, each in cases if each is not MISSING], False)
    elif is_record_class(type(value)) and (own := getattr(value, "__bool__", getattr(value, "__len__", None))):
        return truth(own())  # from which Python would insist on a plain value
    if isinstance(value, torch.SymInt | torch.SymFloat):
        value = value != 0
    if not isinstance(value, torch.SymBool):
        return bool(value)
    current.sizes.free |= value.node.expr.free_symbols
    holds = current.sizes.decided(value.node.expr, lambda dim: reduce(lambda x, y: y.narrowed(x), current.open, dim))
    return value if holds is None else holds


def require(condition: Any) -> None:
    """The call fails unless it holds."""
    if (holds := truth(condition)) is False:
        _fail(True)
    elif holds is not True:
        require_that(holds.node.expr)


def require_that(condition: Any, line: str = "") -> None:
    """The same, of PyTorch's expression. A check that no iteration changes is made once, outside its loop."""
    current = recording()
    if current.streamed and not _suits_a_stream(condition):
        current.unchecked.append(line or users_line())
    elif not current.open or not getattr(current.open[-1], "defers", lambda _: False)(condition):
        _fail(~condition)
    current.sizes.assume_that(condition)


def _suits_a_stream(condition: Any) -> bool:
    """A stream never has its whole length, nor all the values, except one by one in a loop."""
    current = recording()
    is_in_loop = any(hasattr(construct, "index") for construct in current.open)
    return not condition.free_symbols & (current.streamed if is_in_loop else current.streamed | current.sizes.data)


def _fail(formula: Any) -> None:
    """One flag gathers every check. It is written in place, which carries it out of loops and branches."""
    current = recording()
    if current.failed is None:
        with current.inside(current.main):
            current.failed = torch.zeros((), dtype=torch.bool)
    current.failed.logical_or_(current.mark(Number(formula), results=[((), torch.bool)])[0])
