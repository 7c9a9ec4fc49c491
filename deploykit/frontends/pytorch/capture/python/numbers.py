"""Python's operators, for numbers that are only known at run time."""

import math
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from enum import Enum
from functools import partial, partialmethod
from typing import Any
from unittest.mock import patch

import torch

from deploykit.frontends.pytorch.capture.branching import lifting
from deploykit.frontends.pytorch.capture.branching.branches import raise_unless
from deploykit.frontends.pytorch.capture.python.arrays import (
    Array,
    as_numpys,
    as_pythons,
    is_numpys,
    may_be_numpys,
    ufunc_of_number,
)
from deploykit.frontends.pytorch.capture.python.lists import repeated
from deploykit.frontends.pytorch.capture.python.powers import as_wide, float_power, refuse_past_64_bits, whole_power
from deploykit.frontends.pytorch.capture.tracing.conditions import truth
from deploykit.frontends.pytorch.capture.tracing.definitions import unchanged
from deploykit.frontends.pytorch.capture.tracing.logic import kind
from deploykit.frontends.pytorch.capture.tracing.recording import NUMBERS, boxed, form, recording, refusal
from deploykit.frontends.pytorch.capture.tracing.sizes import both, either
from deploykit.frontends.pytorch.capture.values.choices import COMPARISONS
from deploykit.frontends.pytorch.capture.values.readings import Message
from deploykit.frontends.pytorch.capture.values.widening import as_promoted, is_promoted_number, may_be_int
from deploykit.frontends.pytorch.user_code import is_users
from deploykit.frontends.pytorch.variables import SYMBOLIC
from deploykit.frontends.pytorch.watching import watching
from deploykit.symbolic import dims

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_BITWISE = ("and", "or", "xor")


@contextmanager
def python_arithmetic() -> Iterator[None]:
    """PyTorch's symbolic numbers follow the rules of algebra. Python's floats round at every step, and may be NaN."""
    with ExitStack() as patches:
        for symbolic in SYMBOLIC:
            for name in (*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), *COMPARISONS, "neg", "abs", "rlshift"):
                method = partial(_operation, name, getattr(symbolic, f"__{name}__", None))
                patches.enter_context(patch.object(symbolic, f"__{name}__", _as_method(method), create=True))
            for name in (*_BITWISE, *(f"r{name}" for name in _BITWISE)):
                method = partial(_bitwise, name.removeprefix("r"), getattr(symbolic, f"__{name}__", None))
                patches.enter_context(patch.object(symbolic, f"__{name}__", _as_method(method), create=True))
            for name, member in _MEMBERS.items():
                patches.enter_context(patch.object(symbolic, name, member, create=True))
        patches.enter_context(patch.object(torch.SymFloat, "is_integer", lambda number: number % 1 == 0))
        yield


def _bit_count(number: Any) -> Any:
    sizes = recording().sizes
    places = max(abs(end) for end in sizes.bounds(sizes.dim(number))).bit_length()
    powers = torch.tensor([1 << place for place in range(min(places, 63))], dtype=torch.int64)
    return recording().item((boxed(number, torch.int64).abs() // powers % 2).sum(), 0, len(powers))


def _inverted(number: Any) -> Any:
    is_flag = isinstance(number, torch.SymBool) and (is_numpys(number) or recording().in_operator)
    if isinstance(number, torch.SymBool) and not is_flag and may_be_numpys(number):
        raise refusal("takes `~` of a bool that may be numpy's or Python's, which differ. Use `not`.")
    return as_numpys(torch.sym_not(number)) if is_flag else -1 - whole(number)


def _as_numpys_method(number: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    return getattr(Array(boxed(number)), name)(*args, **kwargs)


_MEMBERS: dict[str, Any] = {
    "__array_ufunc__": ufunc_of_number,
    "__invert__": _inverted,
    "__pos__": lambda number: whole(number),
    "bit_count": _bit_count,
    **dict.fromkeys(["item", "tolist"], as_pythons),  # as numpy's have
    **{name: partialmethod(_as_numpys_method, name) for name in ("all", "any", "astype", "clip", "round")},
}


def _as_method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: function(*operands)


def _operation(name: str, original: Any, *operands: Any) -> Any:
    operands = tuple(int(x) if isinstance(x, Enum) and isinstance(x, int) else x for x in operands)
    by_numpy = any(map(is_numpys, operands)) and not recording().in_operator and _are_data(operands)
    if not by_numpy and name in ("add", "radd") and _may_add_as_numpy(operands):
        raise refusal("adds two bools that may be numpy's or Python's, which differ. Use `int(a) + int(b)`.")
    if not by_numpy or (result := _as_numpy_does(name, operands)) is None:
        result = _result(name, original, *operands)
    result = as_numpys(result) if by_numpy else result
    is_unsure = "truediv" not in name and any(map(is_promoted_number, operands)) and all(map(may_be_int, operands))
    return as_promoted(result, is_unsure and isinstance(result, torch.SymFloat))


def _may_add_as_numpy(operands: tuple[Any, ...]) -> bool:
    are_bools = all(isinstance(x, bool | torch.SymBool) for x in operands) and not recording().in_operator
    return are_bools and recording().findings.passes_on_numpys and any(map(may_be_numpys, operands))


def _are_data(operands: tuple[Any, ...]) -> bool:
    """Whether they are numbers that do not follow from the dynamic dimensions, whose formulas are worth keeping."""
    symbols = {symbol for x in operands if isinstance(x, SYMBOLIC) for symbol in x.node.expr.free_symbols}
    return all(isinstance(x, NUMBERS) for x in operands) and not symbols <= recording().dimensions.keys()


def _as_numpy_does(name: str, operands: tuple[Any, ...]) -> Any:
    """None where that is as Python does."""
    plain, kinds = name.removeprefix("r"), {form(x)[1] for x in operands}
    in_order = operands[:: 1 if name == plain else -1]
    if plain == "truediv" or (torch.float64 in kinds and plain not in COMPARISONS):
        return _in_float64(plain, in_order)
    if kinds == {torch.bool} and plain in ("add", "mul"):
        return (either if plain == "add" else both)(*operands)
    if plain in ("floordiv", "mod") and truth(in_order[1] != 0) is not True:
        dividend, divisor = (boxed(x, torch.int64) for x in in_order)
        return (getattr(operator, plain)(dividend, divisor + (divisor == 0)) * (divisor != 0)).item()
    return None


def _result(name: str, original: Any, *operands: Any) -> Any:
    current = recording()
    if name in ("mul", "rmul") and isinstance(operands[1], list) and not current.in_operator:
        return repeated(operands[1], operands[0])
    if name in ("mul", "rmul") and isinstance(operands[1], str):
        return Message()
    if current.in_operator or not all(isinstance(x, NUMBERS) for x in operands):
        return NotImplemented if original is None else original(*operands)
    if any(isinstance(x, torch.SymBool) for x in operands) and (
        name not in ("eq", "ne") or not all(isinstance(x, bool | torch.SymBool) for x in operands)
    ):
        return getattr(whole(operands[0]), f"__{name}__")(*map(whole, operands[1:]))
    caller = sys._getframe(3).f_code.co_filename
    is_ours = not is_users(caller) and caller != lifting.__file__  # which repeats the user's operator for each case
    if name in ("rpow", "rlshift") and isinstance(base := operands[1], int) and _is_count(operands[0]):
        return whole_power(base, operands[0]) if name == "rpow" else base * whole_power(2, operands[0])
    has_float, plain = any(isinstance(x, float | torch.SymFloat) for x in operands), name.removeprefix("r")
    in_order = operands[:: 1 if name == plain else -1]
    is_wide = any(as_wide(x) is not x for x in operands)
    if is_wide and (has_float or plain in ("truediv", *COMPARISONS)):
        return getattr(operator, plain)(*map(as_wide, in_order))
    if not is_ours and not has_float:
        refuse_past_64_bits(plain, in_order)
    if plain == "pow" and has_float and not is_ours:
        return float_power(in_order[0], in_order[1], ZeroDivisionError("0 cannot be raised to a negative power"))
    if plain in ("truediv", "floordiv", "mod") and not is_ours:
        check_divisor(in_order[1])
        if plain != "truediv" and not has_float and _has_either_sign(in_order[1]):
            return divided(*in_order)[plain == "mod"]
        if plain != "truediv" and not has_float:
            operands = (in_order[0], _never_zero(in_order[1]))[:: 1 if name == plain else -1]
    has_nan = any(isinstance(x, float) and math.isnan(x) for x in operands)
    alternates = name == "rpow" and isinstance(operands[0], torch.SymInt) and truth(operands[1] < 0) is True
    if has_float and (plain in ("floordiv", "mod") or has_nan or alternates):
        return _in_float64(plain, in_order)
    operands = tuple(map(rounded, operands))
    with current.operator(), watching(None):  # PyTorch comes back here with the same operands
        result = original(*operands)
    if has_float and _is_rearranged(result, operands):
        return _in_float64(plain, in_order)
    if isinstance(result, torch.SymInt) and result.node.expr.free_symbols & current.sizes.data and not is_ours:
        result = simplified(result)
    if is_wide and plain in ("add", "sub", "mul", "neg") and isinstance(result, torch.SymInt):
        current.origins.powers[result.node.expr] = getattr(operator, plain)(*map(as_wide, in_order))
    may_be_nan = isinstance(result, torch.SymBool) and any(not x.is_integer for x in result.node.expr.free_symbols)
    return _as_new_symbol(result) if may_be_nan else result


def _is_rearranged(result: Any, operands: tuple[Any, ...]) -> bool:
    """By algebra, in which `x != x` is never so, and `(n + 1.0) * 0.1` is `0.1 * n + 0.1`."""
    left = result.node.expr.free_symbols if isinstance(result, SYMBOLIC) else set()
    if any(not x.node.expr.free_symbols <= left for x in operands if is_measured(x)):
        return True
    has_terms = any(isinstance(x, torch.SymFloat) and kind(x.node.expr) in ("Add", "Mul") for x in operands)
    is_sum = isinstance(result, torch.SymFloat) and kind(result.node.expr) in ("Add", "Mul")
    return has_terms and is_sum and not recording().sizes.is_exact(result)


def _in_float64(name: str, operands: tuple[Any, ...]) -> Any:
    function = getattr(operator, name)
    result = function(*(boxed(x, torch.float64) for x in operands)).item()
    return recording().sizes.note_computed(result, function, *operands)


def _as_new_symbol(number: Any) -> Any:
    return recording().sizes.note_computed(boxed(number).item(), unchanged, number)


def _is_count(number: Any) -> bool:
    """Whether it is an integer that is not made from dynamic dimensions alone."""
    return isinstance(number, torch.SymInt) and not number.node.expr.free_symbols <= recording().dimensions.keys()


def _bitwise(name: str, original: Any, a: Any, b: Any) -> Any:
    if recording().in_operator or not isinstance(b, NUMBERS):
        return NotImplemented if original is None else original(a, b)
    if isinstance(a, torch.SymBool) and isinstance(b, bool | torch.SymBool):
        result = original(a, b) if name != "xor" else (a | b) & torch.sym_not(a & b)
        return as_numpys(result) if is_numpys(a) or is_numpys(b) else result
    refuse_past_64_bits("mod" if name == "and" else name, (a, b))
    if name == "and" and isinstance(b, int) and b >= 0 and (b + 1).bit_count() == 1:  # which keeps its bounds known
        return whole(a) % (b + 1)
    return getattr(operator, f"__{name}__")(boxed(a, torch.int64), boxed(b, torch.int64)).item()


def is_measured(number: Any) -> bool:
    """Whether it is a float that does not follow from sizes alone, and so may be NaN."""
    return isinstance(number, torch.SymFloat) and any(not x.is_integer for x in number.node.expr.free_symbols)


def check_divisor(divisor: Any) -> None:
    if isinstance(divisor, SYMBOLIC):
        raise_unless(divisor != 0, ZeroDivisionError("division by zero"))


def _has_either_sign(number: Any) -> bool:
    return isinstance(number, torch.SymInt) and truth(number >= 0) is not True and truth(number < 0) is not True


def _never_zero(divisor: Any) -> Any:
    """Of one sign. A formula may be worked out ahead of the branch that rules 0 out."""
    if not isinstance(divisor, torch.SymInt):
        return divisor
    size = recording().sizes.dim(divisor)
    if not dims.low(size) <= 0 <= dims.high(size):
        return divisor
    return torch.sym_max(divisor, 1) if truth(divisor >= 0) is True else torch.sym_min(divisor, -1)


def divided(a: Any, b: Any) -> tuple[Any, Any]:
    """`divmod`, by what is not 0. The algebra of sizes takes a divisor of one sign."""
    if isinstance(a, float | torch.SymFloat) or not _has_either_sign(b):
        return a // _never_zero(b), a % _never_zero(b)
    quotient = torch.div(boxed(a, torch.int64), boxed(b), rounding_mode="floor").item()
    return quotient, a - quotient * b


def simplified(number: Any) -> Any:
    sizes = recording().sizes
    return number if (size := recording().named(old := sizes.dim(number))) is old else sizes.number(size)


def rounded(number: Any) -> Any:
    """A new symbol in place of a formula that Python would have rounded by now."""
    is_formula = isinstance(number, torch.SymFloat) and not recording().sizes.is_exact(number)
    return _as_new_symbol(number) if is_formula else number


def whole(number: Any) -> Any:
    """A bool as 0 or 1."""
    if not isinstance(number, torch.SymBool):
        return number
    sizes, symbol = recording().sizes, recording().item(boxed(number, torch.int64), 0, 1)
    sizes.definitions[sizes.dim(symbol)] = sizes.dim(number)
    return symbol
