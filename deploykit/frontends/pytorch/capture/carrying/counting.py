"""How many iterations a loop has, from the condition on which it goes on after each."""

from dataclasses import dataclass
from functools import reduce
from typing import Any

from deploykit.frontends.pytorch.capture.tracing.logic import kind
from deploykit.frontends.pytorch.capture.tracing.recording import Construct
from deploykit.frontends.pytorch.capture.tracing.sizes import Sizes
from deploykit.symbolic import dims
from deploykit.symbolic.dims import Dim, Symbol


@dataclass(frozen=True)
class Counting:
    """Each condition is a bool or a SymBool."""

    loop: Construct
    index: Symbol
    most: Dim
    is_for: bool  # whether it is a `for` loop, which has that many items

    @property
    def _sizes(self) -> Sizes:
        return self.loop.recording.sizes

    def count(self, starts: Any, first: Any, later: Any) -> tuple[Dim, bool]:
        """The number of iterations and True, or else the most that there can be and False."""
        sizes, allowed = self._sizes, None if self._differ(first, later) else self._allowed(later)
        count = self.most if allowed is None else sizes.least(self.most, allowed) if self.is_for else allowed
        if starts is not True and not (allowed is not None and self._starts_alike(starts, later)):
            count = (count if allowed is None else sizes.most(count, 1)) * sizes.dim(starts)
        elif starts is True and not self.is_for:
            count = sizes.most(count, 1)
        elif self.is_for and allowed is not None:
            count = sizes.least(self.most, sizes.most(allowed, 1))
        return count, allowed is not None

    def guessed_most(self, goes_on: Any) -> int | None:
        """`if is_done or len(tokens) >= 30: break` bounds all that a `while` loop makes."""
        if self.is_for or isinstance(goes_on, bool) or self._allowed(goes_on) is not None:
            return None
        comparisons = goes_on.node.expr.find(lambda part: part.is_Relational)
        margins = [x for each in comparisons for x in self._sizes.margins(each) or ()]
        firsts = [dims.substitute(x, {self.index: 0}) for x in margins if dims.atoms_of(x) == {self.index}]
        lasts = {abs(x) + step for x in firsts if isinstance(x, int) for step in (0, 1)} - {0}
        return next((last + 1 for last in sorted(lasts) if self.ends_at(goes_on, last)), None)

    def ends_at(self, goes_on: Any, index: Dim) -> bool:
        """Whether no iteration follows that one."""
        if isinstance(goes_on, bool):
            return not goes_on
        return self._sizes.decided(goes_on.node.expr, lambda x: dims.substitute(x, {self.index: index})) is False

    def _margins(self, condition: Any) -> list[Dim] | None:
        if isinstance(condition, bool):
            return [] if condition else None
        expression = condition.node.expr
        if kind(expression) == "Unequality" and all(part.is_integer for part in expression.args):
            gap = self._sizes.of_expression(expression.lhs - expression.rhs)
            pace, first = dims.stride(gap, self.index), dims.substitute(gap, {self.index: 0})
            if not isinstance(pace, int) or abs(pace) != 1:
                return None
            # It may start past the value that would end it.
            return [-pace * gap - 1] if self._sizes.is_nonnegative(-pace * first) else None
        return self._sizes.margins(expression)

    def _allowed(self, goes_on: Any) -> Dim | None:
        """The iterations that run until a condition on the index fails, or None if it is on something else too."""
        margins = self._margins(goes_on)
        if margins is None or self.loop.inner_symbols(*margins) - {self.index} or not (margins or self.is_for):
            return None
        counts: list[Dim] = []
        for margin in margins:
            pace = dims.stride(margin, self.index)
            if not isinstance(pace, int) or pace >= 0:
                return None
            counts.append(dims.substitute(margin, {self.index: 0}) // -pace + 2)
        return reduce(self._sizes.least, counts) if counts else self.most

    def _at(self, condition: Any, index: int) -> set[Dim] | None:
        margins = self._margins(condition)
        return None if margins is None else {dims.substitute(margin, {self.index: index}) for margin in margins}

    def _differ(self, first: Any, later: Any) -> bool:
        """Whether the first iteration ends otherwise than a later one would in its place."""
        at_first = self._at(later, 0)
        is_true = first is True and at_first is not None and all(dims.low(margin) >= 0 for margin in at_first)
        return not is_true and self._at(first, 0) != at_first

    def _starts_alike(self, starts: Any, goes_on: Any) -> bool:
        """Whether the test before the first iteration is the one after each, as if there had been one before."""
        before = self._at(goes_on, -1)
        return before is not None and (self._at(starts, 0) or set()) == before
