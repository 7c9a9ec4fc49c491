"""Each time that PyTorch, or Python under it, needs a plain answer about a dynamic dimension.

torch.export would give the example's answer, and record a guard that no exported graph can keep. Here the answer is
proved from what is known, or checked when the model runs, or the model is refused.
"""

import linecache
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from deploykit.frontends.pytorch.capture.tracing.conditions import require_that, truth
from deploykit.frontends.pytorch.capture.tracing.findings import Refused
from deploykit.frontends.pytorch.capture.tracing.logic import kind
from deploykit.frontends.pytorch.capture.tracing.recording import Recording, refusal
from deploykit.frontends.pytorch.internals import answering, is_sizing_memory, static_value
from deploykit.frontends.pytorch.user_code import is_written_by_user

_TORCH = str(Path(torch.__file__).parent) + "/"
_CONVERSIONS = {torch.SymBool: ["__bool__"], torch.SymInt: ["__index__", "__int__"], torch.SymFloat: ["__float__"]}


class Guards:
    def __init__(self, current: Recording) -> None:
        self._recording, self._sizes = current, current.sizes
        self._names = current.dimensions
        self.pending: list[Any] = []

    @contextmanager
    def active(self) -> Iterator[None]:
        with ExitStack() as patches:
            for number, names in _CONVERSIONS.items():
                for name in names:
                    patches.enter_context(patch.object(number, name, self._converting(getattr(number, name))))
            patches.enter_context(answering(self._evaluate, self._expect))
            yield

    def check(self) -> bool:
        """No check can be recorded in the middle of an operator, so they follow it. Gives whether there were any."""
        unproved = [x for x in dict.fromkeys(self.pending) if self._sizes.decided(x) is not True]
        for condition in unproved:
            require_that(condition)
        return bool(unproved)

    def needs_a_number(self, symbols: Any = ()) -> Refused:
        if symbols and symbols <= self._names.keys():
            name = next(name for symbol, name in self._names.items() if symbol in symbols)
            return refusal(
                f"needs a plain number, where it has the dynamic dimension {name}. Make {name} a number in [shape]."
            )
        return refusal(
            "needs a plain number, where it has one that is only known at run time. Write it with tensors or `if`."
        )

    def _converting(self, original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def convert(number: Any) -> Any:
            if self._recording.in_operator or not (symbols := number.node.expr.free_symbols):
                return original(number)
            if isinstance(number, torch.SymBool) and isinstance(holds := truth(number), bool):
                return holds
            if isinstance(number, torch.SymInt) and isinstance(
                size := self._sizes.pinned(self._sizes.dim(number)), int
            ):
                return size
            frame: Any = sys._getframe(1)
            while not is_written_by_user(frame.f_code):
                if frame.f_code.co_filename.startswith(_TORCH) or frame.f_code.co_name == "__torch_function__":
                    return original(number)
                frame = frame.f_back
            if not linecache.getline(frame.f_code.co_filename, 1):
                raise refusal("has no source file, so its loops and branches cannot be followed. Put it in a .py file.")
            raise self.needs_a_number(symbols)

        return convert

    def _evaluate(self, node: Any, harmless: Any) -> Any:
        """`harmless` is an answer that PyTorch says is right to go on with, whatever the truth."""
        formula = node.expr
        if not formula.free_symbols or not self._sizes.knows(formula):  # such as the count of what `nonzero` finds
            return NotImplemented
        if node.is_bool() and (holds := self._sizes.decided(formula)) is not None:
            return holds
        if node.is_int() and isinstance(size := self._sizes.pinned(self._sizes.of_expression(formula)), int):
            return size
        if node.is_bool() and (holds := _apart_from_broadcasting(node)) is not None:
            return holds
        if harmless is not None:
            return harmless
        if node.hint is None and kind(formula) in ("Equality", "Unequality") and not {0, 1} & set(formula.args):
            self._check(formula if kind(formula) == "Equality" else ~formula)  # a layer compares two shapes
            return kind(formula) == "Equality"
        if node.hint is None and kind(formula) == "And" and all(kind(x) == "Equality" for x in formula.args):
            self._check(formula)  # or two whole shapes
            return True
        if not node.is_bool() or node.hint is None:
            raise self.needs_a_number(formula.free_symbols)
        # That two sizes differ picks an operator's general way, which is right when they happen to be equal too.
        guard = formula if node.hint else ~formula
        if not (self._recording.in_operator and kind(guard) == "Unequality"):
            self._check(guard)
        return bool(node.hint)

    def _expect(self, node: Any) -> Any:
        formula = node.expr
        if not formula.free_symbols or not self._sizes.knows(formula):
            return NotImplemented
        if (holds := self._sizes.decided(formula)) is None:
            self._check(formula)
        return holds is not False

    def _check(self, condition: Any) -> None:
        if is_sizing_memory():
            return
        is_pinned = kind(condition) == "Equality" and condition.rhs.is_Integer and condition.lhs in self._names
        if is_pinned and not self._recording.open:
            raise self.needs_a_number(condition.free_symbols)
        if self._recording.in_operator:
            self.pending.append(condition)
        else:
            require_that(condition)


def _apart_from_broadcasting(node: Any) -> bool | None:
    """PyTorch asks whether a size is 1 to choose a result's strides, which mean nothing in the graph, or to broadcast.

    A dynamic dimension never broadcasts: where it meets another size, the library checks that they are equal.
    """
    formula = node.expr
    if kind(formula) in ("Equality", "Unequality") and 1 in formula.args and node.hint is not None:
        return kind(formula) == "Unequality"
    return None if (value := static_value(node)) is None else bool(value)
