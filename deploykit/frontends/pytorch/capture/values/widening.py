"""A number that is an int on one path and a float on another, or an item of a list that holds both.

The wider type holds it, and it is `promoted`. Python gives the same values either way, and so does PyTorch until a
tensor takes its type from such a number. That tensor is `untyped`: it may be computed with, but may not round other
values to its type. Where that is refused, the next attempt keeps the kinds of number apart.
"""

import re
from typing import Any

import torch
from torch import Tensor

from deploykit.frontends.pytorch.capture.tracing.constants import leaves
from deploykit.frontends.pytorch.capture.tracing.findings import Precaution
from deploykit.frontends.pytorch.capture.tracing.recording import NUMBERS, form, recording, refusal, users_line
from deploykit.frontends.pytorch.capture.values.symbolic_lists import SymbolicList
from deploykit.frontends.pytorch.events import Region

_CONVERTS = re.compile(r"float|double|half|long|int|short|bool|(__[ri]?)?(true_?)?div(ide)?_*|mean|std|var")
_IMPOSES_ITS_TYPE = re.compile(
    r".*(fill|scatter|put|_like).*|new(_.*)?|to|type(_as)?|pad|index_(add|copy)|dtype|is_floating_point|"
    r"[a-z].*[^_]_|__i[a-z]+__|__setitem__"
)
_DIFFERS_FOR_BOOLS = re.compile(r"__(getitem|setitem|invert)__|bitwise_not")


def is_promoted_number(value: Any) -> bool:
    return isinstance(value, NUMBERS) and id(value) in recording().origins.promoted


def may_be_int(number: Any) -> bool:
    return isinstance(number, NUMBERS) and (form(number)[1] != torch.float64 or is_promoted_number(number))


def as_promoted(number: Any, if_so: bool = True) -> Any:
    if if_so and isinstance(number, torch.SymInt | torch.SymFloat):
        recording().origins.promoted[id(number)] = number
    return number


def are_mixed(a: Any, b: Any) -> bool:
    """Whether a number that stands for both is promoted."""
    return form(a)[1] != form(b)[1] or is_promoted_number(a) or is_promoted_number(b)


def check_use(name: str, operands: list[Any]) -> None:
    """Of any call of PyTorch's."""
    untyped, has_type = recording().origins.untyped, any(isinstance(x, torch.dtype) for x in operands)
    for place, x in enumerate(operands):
        if id(x) not in untyped:
            continue
        is_lending = place == (1 if name in ("to", "type_as") else 0) and not has_type
        may_be_bool = not x.is_floating_point() and (place or not name.endswith("item__"))
        if (is_lending and _IMPOSES_ITS_TYPE.fullmatch(name)) or (may_be_bool and _DIFFERS_FOR_BOOLS.fullmatch(name)):
            raise refusal(f"uses {untyped[id(x)][1]}")


def note_result(name: str, operands: list[Any], result: Any) -> None:
    origins, takes_lists = recording().origins, name in ("tensor", "as_tensor")
    if not (origins.promoted or origins.untyped or takes_lists):
        return
    if _CONVERTS.fullmatch(name) or any(isinstance(x, torch.dtype) for x in operands):
        return
    unsure, sure = _by_type(operands, takes_lists)
    if name == "item":
        as_promoted(result, bool(unsure))
    for made in (x for x in leaves(result) if isinstance(x, Tensor) and not any(x is each for each in operands)):
        if any(_decides(form(x)[1], made.dtype, sure) for x in unsure):
            recording().suggest(Precaution.KINDS_OF_NUMBER_APART)
            reason = (
                f"a tensor that {users_line()} makes from numbers whose type is only known at run time. "
                "Give it a `dtype`, or keep only floats there."
            )
            reason = next((origins.untyped[id(x)][1] for x in unsure if _is_untyped(x)), reason)
            origins.untyped[id(made)] = made, reason


def _decides(own: torch.dtype, result: torch.dtype, sure: list[torch.dtype]) -> bool:
    is_of_its_kind = torch.can_cast(own, result) and torch.can_cast(result, own)
    return own != torch.bool and is_of_its_kind and not any(torch.can_cast(own, x) for x in sure)


def _is_untyped(value: Any) -> bool:
    return id(value) in recording().origins.untyped


def _by_type(operands: list[Any], takes_lists: bool) -> tuple[list[Any], list[torch.dtype]]:
    """The operands that may be of a narrower type, and the types of the others."""
    runs = [x for x in operands if isinstance(x, SymbolicList)] if takes_lists else []
    with recording().inside(Region()):  # only a trial
        items = [x for run in runs for x in leaves(run.at(0)) if isinstance(x, NUMBERS)]
    given = [x for x in operands if isinstance(x, (Tensor, *NUMBERS))]
    is_mixed = any(are_mixed(item, x) for item in items for x in (*items, *given))  # a run may be empty
    unsure = [x for x in given if is_promoted_number(x) or _is_untyped(x)]
    sure = [form(x)[1] for x in given if not any(x is each for each in unsure)]
    return [*unsure, *(items if is_mixed else ())], sure
