"""Powers and products of run-time numbers, which may leave the range of their type."""

import math
import operator
from typing import Any

import torch

from deploykit.frontends.pytorch.capture.branching.branches import is_in_try, raise_unless
from deploykit.frontends.pytorch.capture.tracing.conditions import require, truth
from deploykit.frontends.pytorch.capture.tracing.recording import form, is_huge, recording, refusal
from deploykit.frontends.pytorch.capture.tracing.sizes import WIDEST, both, either
from deploykit.frontends.pytorch.capture.tracing.windows import view
from deploykit.frontends.pytorch.capture.values.choices import COMPARISONS
from deploykit.frontends.pytorch.events import Window

_EXACT_BITS = 53  # of a float64
_HALF_WIDTH = 1 << 32


def float_power(base: Any, exponent: Any, at_zero: Exception, below_zero: Exception | None = None) -> Any:
    """With the errors that Python raises. Where `**` would give a complex number, the call fails."""
    if truth(exponent >= 0) is not True:
        raise_unless(torch.sym_not(both(truth(base == 0), truth(exponent < 0))), at_zero)
    if form(exponent)[1] == torch.float64 and (is_negative := truth(base < 0)) is not False:
        is_real = torch.sym_not(both(is_negative, truth(exponent % 1 > 0)))
        if below_zero:
            raise_unless(is_real, below_zero)
        else:
            require(is_real)
    result = base**exponent
    if is_in_try():
        was_endless = either(truth(abs(base) == math.inf), truth(abs(exponent) == math.inf))
        raise_unless(either(truth(abs(result) != math.inf), was_endless), OverflowError("the result is too large"))
    return result


def whole_power(base: int, exponent: torch.SymInt) -> Any:
    """Python's integers have no end, and `min(2 ** misses, 16)` relies on that. Using a huge one itself is an error."""
    current = recording()
    if base == -1:
        return 1 - exponent % 2 * 2
    if base < 2 or truth(exponent >= 0) is not True:
        return float(base) ** exponent
    powers = [base**n for n in range(_EXACT_BITS + 1) if base**n <= 2**_EXACT_BITS]
    table, within = torch.tensor(powers), torch.sym_min(exponent, len(powers) - 1)
    exact, capped = (current.item(view(table, Window(0, current.sizes.dim(n))), 1) for n in (exponent, within))
    current.origins.powers[exact.node.expr] = capped * float(base) ** (exponent - within)
    return exact


def as_wide(number: Any) -> Any:
    """A float in place of an integer that may outgrow 64 bits."""
    return recording().origins.powers.get(number.node.expr, number) if isinstance(number, torch.SymInt) else number


def refuse_past_64_bits(name: str, operands: tuple[Any, ...]) -> None:
    """A huge factor or modulus is the mark of a hash or a random generator, which counts on integers with no end."""
    sizes, constants = recording().sizes, [abs(x) for x in operands if isinstance(x, int)]
    symbols = [sizes.dim(x) for x in operands if isinstance(x, torch.SymInt)]
    most = max((abs(end) for x in symbols for end in sizes.bounds(x)), default=0)
    if name == "mul":
        may_wrap = any(x > _HALF_WIDTH // 2 and x * most >= WIDEST for x in constants)
    elif name in ("add", "sub") and any(map(is_huge, operands)):
        ends = [sizes.bounds(sizes.dim(x)) for x in operands]
        may_wrap = any(not -WIDEST <= getattr(operator, name)(a, b) < WIDEST for a in ends[0] for b in ends[1])
    else:
        may_wrap = name == "mod" and any(x > _HALF_WIDTH for x in constants) and most > 2 * WIDEST
    if may_wrap or (name not in COMPARISONS and any(x > WIDEST for x in constants)):
        raise refusal("may need integers of over 64 bits. Use smaller constants, or a float such as `math.inf`.")
