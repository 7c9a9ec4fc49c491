"""How a variable is held in tensors from one iteration or call to the next.

A layout starts empty, and widens until it fits every value that the variable is seen to have. These are all the kinds
of value that may differ. Any other object is either one of a few, told apart by a tag, or undefined.

| The variable holds           | Its leaves                                |
| ---------------------------- | ----------------------------------------- |
| Always the same value        | None                                      |
| A bool, an int or a float    | A bool, an int64 or a float64             |
| A tensor                     | The tensor                                |
| A tuple, list, dict, record  | Those of its items                        |
| A list or tensor that fills  | A count, and room for the most it may hold |
| One of several of those      | A tag, and the leaves of each             |
"""

import operator
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deploykit.errors import DeploykitError
from deploykit.frontends.pytorch.capture.branching.lifting import for_each_case
from deploykit.frontends.pytorch.capture.carrying.fillings import Cached, FillingList, FillingTensor
from deploykit.frontends.pytorch.capture.carrying.variants import Carrier, Fixed, Leaf, Plain, Variant, is_signed_number
from deploykit.frontends.pytorch.capture.tracing.definitions import Peaks
from deploykit.frontends.pytorch.capture.tracing.recording import recording
from deploykit.frontends.pytorch.capture.values.choices import (
    MOST_CASES,
    UNUSED,
    Choice,
    Composite,
    Undefined,
    built,
    cases_of,
    note_order,
)
from deploykit.frontends.pytorch.capture.values.items import Column
from deploykit.frontends.pytorch.capture.values.symbolic_lists import SymbolicList, is_long
from deploykit.frontends.pytorch.capture.values.widening import is_promoted_number
from deploykit.frontends.pytorch.internals import is_traced
from deploykit.frontends.pytorch.tables import CONSTANTS
from deploykit.frontends.pytorch.variables import MISSING, SYMBOLIC, key_name
from deploykit.symbolic.dims import Dim, low

FEW_SLOTS = 2  # of a long list, that change. If still more turn out to, one stack holds all its items
_MOST_SHAPES = 2  # of one rank, or lengths of a list. A variable that takes more is one that fills


class Record(Variant):
    def __init__(self, tree: Composite) -> None:
        self.like, self._is_shared = Composite(tree.like, {}), False
        self.shifts = False  # whether it is a long list in which each attempt finds more items to change
        self.layouts = {key: Layout() for key in tree.items}

    def _has_keys_of(self, tree: Any) -> bool:
        is_alike = isinstance(tree, Composite) and self.like.is_like(tree.like)
        if is_alike and isinstance(tree.like, dict):
            note_order(tree.like, tree.items, self.layouts)
        return is_alike and tree.items.keys() == self.layouts.keys()

    def fits(self, tree: Any) -> bool:
        if not self._has_keys_of(tree) or tree.is_shared > self._is_shared:
            return False
        return all(layout.fits(tree.items[key]) for key, layout in self.layouts.items())

    def widened(self, tree: Any, carrier: Carrier) -> Variant | None:
        if not self._has_keys_of(tree) or _is_symbolic(tree):
            return None
        self._is_shared |= tree.is_shared
        before = self._changing()
        for key, layout in self.layouts.items():
            layout.widen(tree.items[key], carrier)
        self.shifts = tree.is_sequence and FEW_SLOTS <= before < self._changing() and is_long(len(tree.items))
        return self

    def _changing(self) -> int:
        return sum(bool(layout.leaves()) for layout in self.layouts.values())

    def leaves(self) -> list[Leaf]:
        return [_under(key_name(key), leaf) for key, layout in self.layouts.items() for leaf in layout.leaves()]

    def flattened(self, tree: Any) -> list[Any]:
        return [leaf for key, layout in self.layouts.items() for leaf in layout.flattened(tree.items[key])]

    def value(self, leaves: Iterator[Any], carrier: Carrier) -> Any:
        container = built(Composite(self.like.like, {key: x.value(leaves, carrier) for key, x in self.layouts.items()}))
        if self._is_shared:
            carrier.note_shared(container)
        return container


class Layout:
    def __init__(self, in_place: bool = False) -> None:
        """A list that is held `in_place` stays the same object, so it cannot be a Choice."""
        self.variants: list[Variant] = []
        self._in_place = in_place
        self._lists: FillingList | None = None  # fits every list so far

    def fits(self, tree: Any) -> bool:
        return all(value is UNUSED or self._place_of(value) is not None for _, value in cases_of(tree))

    def widen(self, tree: Any, carrier: Carrier) -> None:
        for _, value in cases_of(tree):
            if isinstance(value, Composite) and value.is_sequence:
                wider = self._lists and self._lists.widened(value, carrier)
                self._lists = wider or FillingList(value.like, None, False).widened(value, carrier)  # type: ignore[assignment]
            if value is UNUSED or self._place_of(value) is not None:
                continue
            for place, variant in enumerate(self.variants):
                if (wider := variant.widened(value, carrier)) is not None:
                    self.variants[place] = wider
                    if isinstance(wider, Record) and wider.shifts and self._lists and self._lists.item:
                        self._stack_lists(value)
                    break
            else:
                self._add(value, carrier)

    def leaves(self) -> list[Leaf]:
        own = [variant.leaves() for variant in self.variants]
        is_plain = sum(map(bool, own)) <= 1
        leaves = [_under("" if is_plain else f".{n}", leaf) for n, some in enumerate(own) for leaf in some]
        tag = Leaf(".case" if leaves else "", (), torch.int64, True, 0, len(own) - 1)
        return [tag, *leaves] if own[1:] else leaves

    def flattened(self, tree: Any) -> list[Any]:
        """A variant that is not the present one gives zeros."""

        def of_case(value: Any) -> tuple[Any, ...]:
            place = None if value is UNUSED else self._place_of(value)
            own = [
                x.flattened(value) if n == place else [y.zeros() for y in x.leaves()]
                for n, x in enumerate(self.variants)
            ]
            return (*([place or 0] if own[1:] else []), *(leaf for some in own for leaf in some))

        return list(for_each_case(tree, of_case, forced=True))

    def value(self, leaves: Iterator[Any], carrier: Carrier) -> Any:
        if not self.variants[1:]:
            return self.variants[0].value(leaves, carrier) if self.variants else UNUSED
        tag, cases = next(leaves), []
        for place, variant in enumerate(self.variants):
            own = [next(leaves) for _ in variant.leaves()]
            cases.append((tag == place, variant.value(iter(own), carrier)))
            recording().origins.zeros_unless |= {id(x): (x, cases[-1][0]) for x in own if isinstance(x, Tensor)}
        return Choice(cases)

    def peaks(self, tree: Any) -> dict[Any, Peaks]:
        """Of each list in it that fills."""
        place = None if tree is UNUSED or isinstance(tree, Choice) else self._place_of(tree)
        variant = None if place is None else self.variants[place]
        if isinstance(variant, Record):
            return dict(pair for key, x in variant.layouts.items() for pair in x.peaks(tree.items[key]).items())
        return {variant: variant.peaks(tree)} if isinstance(variant, FillingList) else {}

    def replaced(self, value: Any, suffix: str, new: Any) -> Any:
        """A value of the module's own, with one plain leaf replaced. Where it is None, the others are zeros."""
        variant = max(self.variants, key=lambda each: len(each.leaves()))
        if isinstance(variant, Plain) and not suffix:
            return new
        if not isinstance(variant, Record) or not isinstance(variant.like.like, tuple | list):
            raise DeploykitError(
                "[initial] can only name a tensor or a number that the module keeps. Set it in the module."
            )
        blanks = (torch.zeros(leaf.shape, dtype=leaf.dtype) for leaf in variant.leaves())
        items = dict(enumerate(value or blanks))
        key = next(key for key in items if re.fullmatch(rf"_{key}(\D.*)?", suffix))
        items[key] = variant.layouts[key].replaced(items[key], suffix.removeprefix(f"_{key}"), new)
        return built(Composite(variant.like.like, items))

    def _place_of(self, value: Any) -> int | None:
        return next((place for place, variant in enumerate(self.variants) if variant.fits(value)), None)

    def _add(self, value: Any, carrier: Carrier) -> None:
        if isinstance(value, Tensor):
            self._add_tensor(value, carrier)
        elif isinstance(value, Composite):
            self._add_container(value, carrier)
        elif isinstance(value, SYMBOLIC):
            self.variants.append(Plain(Column.of(value), is_signed_number(value), is_promoted_number(value)))
        elif self._can_be_told_apart(value, carrier):
            self.variants.append(Fixed(value))
        else:
            reason = (
                f"`{carrier.name}`, which changes {carrier.between} in a way that no graph can hold. "
                "Keep a tensor or a number in it, or one of a few constants."
            )
            self.variants = [_Anything(Undefined(reason))]

    def _can_be_told_apart(self, value: Any, carrier: Carrier) -> bool:
        """An object that is made anew each time is not, the second time."""
        is_constant = isinstance(value, (*CONSTANTS, Undefined)) and not isinstance(
            value, np.number | complex | Fraction
        )
        is_method = isinstance(value, MethodType) and carrier.is_lasting(value.__self__)
        if is_constant or is_method or value is MISSING or carrier.is_lasting(value):
            return len(self.variants) < MOST_CASES
        others = [x.fixed for x in self.variants if isinstance(x, Fixed) and not carrier.is_lasting(x.fixed)]
        return not isinstance(value, SymbolicList) and not any(type(other) is type(value) for other in others)

    def _add_tensor(self, value: Tensor, carrier: Carrier) -> None:
        constants, column = recording().constants, Column.of(value)
        shapes = {x: shape for x in self.variants if (shape := _shape_if_like(x, column)) is not None}
        pairs = [pair for shape in shapes.values() for pair in zip(shape, column.shape, strict=True)]
        is_drained = any(not isinstance(m, int) and isinstance(m - n, int) and m != n for m, n in pairs)  # T, T - 8
        if carrier.keeps_constants and not shapes and (cached := Cached.of(value)):
            self.variants.append(cached)
        elif len(shapes) >= _MOST_SHAPES or is_drained or not all(map(carrier.is_steady, column.shape)):
            axes = zip(column.shape, *shapes.values(), strict=True)
            steady = [sizes[0] if len(set(sizes)) == 1 and carrier.is_steady(sizes[0]) else None for sizes in axes]
            filling = FillingTensor(steady, value, any(low(n) < 1 for shape in shapes.values() for n in shape))
            self.variants = [*(x for x in self.variants if x not in shapes), filling]
        elif carrier.keeps_constants and constants.is_known(value):
            self.variants.append(Fixed(constants.call(torch.clone, value) if is_traced(value) else value))
        else:
            self.variants.append(Plain(column, True))

    def _stack_lists(self, like: Composite) -> None:
        assert self._lists
        others = [x for x in self.variants if not (isinstance(x, Record) and x.like.is_like(like.like))]
        self.variants = [*others, self._lists]

    def _add_container(self, value: Composite, carrier: Carrier) -> None:
        alike = [x for x in self.variants if isinstance(x, Record) and x.like.is_like(value.like)]
        most = 1 if self._in_place or (isinstance(value.like, deque) and value.like.maxlen) else _MOST_SHAPES
        if value.is_sequence and self._lists and (len(alike) >= most or _is_symbolic(value)):
            self._stack_lists(value)
        elif len(alike) < MOST_CASES // 4:
            self.variants.append(Record(value).widened(value, carrier) or Record(value))
        else:
            self._add(SymbolicList(0, lambda _: None), carrier)


class _Anything(Fixed):
    def fits(self, tree: Any) -> bool:
        return True


def _shape_if_like(variant: Variant, column: Column) -> tuple[Dim, ...] | None:
    is_tensor = isinstance(variant, Fixed) and isinstance(variant.fixed, Tensor)
    own = Column.of(variant.fixed) if is_tensor else getattr(variant, "column", None)  # type: ignore[attr-defined]
    is_like = own is not None and (len(own.shape), *own[1:]) == (len(column.shape), *column[1:])
    if own is None or not is_like:
        return None
    # `torch.zeros(0, 0, 0)` stands for no cache at all, and is not its shortest form.
    is_apart = 0 in (*own.shape, *column.shape) and sum(map(operator.ne, own.shape, column.shape)) > 1
    return None if is_apart else own.shape


def _under(suffix: str, leaf: Leaf) -> Leaf:
    return replace(leaf, suffix=suffix + leaf.suffix)


def _is_symbolic(tree: Composite) -> bool:
    return any(isinstance(item, SymbolicList) for item in tree.items.values())
