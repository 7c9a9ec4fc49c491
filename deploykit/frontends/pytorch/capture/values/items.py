"""Lists whose items are all alike, held as one stack for each tensor or number in an item."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import reduce
from itertools import groupby
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from deploykit.frontends.pytorch.capture.tracing.findings import Precaution, Refused
from deploykit.frontends.pytorch.capture.tracing.recording import boxed, fits_a_tensor, form, recording
from deploykit.frontends.pytorch.capture.tracing.sizes import either
from deploykit.frontends.pytorch.capture.tracing.windows import view
from deploykit.frontends.pytorch.capture.values.choices import cases_of, narrowed, one_of
from deploykit.frontends.pytorch.capture.values.readings import Reading
from deploykit.frontends.pytorch.capture.values.symbolic_lists import SymbolicList, length_of
from deploykit.frontends.pytorch.capture.values.trees import is_users_record, tree_flatten, tree_leaves
from deploykit.frontends.pytorch.capture.values.widening import as_promoted, is_promoted_number
from deploykit.frontends.pytorch.events import ReadOnly, Region, Window
from deploykit.frontends.pytorch.internals import register_pytree_node, tree_unflatten
from deploykit.frontends.pytorch.spectra import Spectrum
from deploykit.frontends.pytorch.tables import contents_of
from deploykit.symbolic.dims import Dim


def as_item(value: Any) -> Any:
    """Stacks hold what is in it, and would not see a change to one of its lists or dicts."""
    if not isinstance(value, Tensor | Spectrum) and (contents := contents_of(value)) is not None:
        cause = (
            "changes a list, a dict or an object that is an item of a list of dynamic length. "
            "Replace the whole item, as in `spans[-1] = (start, end)`."
        )
        recording().note_copy(value, cause)
        as_item(tuple(contents.values()))
    if isinstance(value, Tensor):
        recording().origins.items[id(value)] = value
    for part in value if isinstance(value, tuple) else ():
        as_item(part)
    return value


def read_item(leaves: list[Any], structure: Any) -> Any:
    item = as_item(tree_unflatten(leaves, structure))
    recording().origins.read_items[id(item)] = item
    return item


class Column(NamedTuple):
    shape: tuple[Dim, ...]
    dtype: torch.dtype
    is_number: bool

    @classmethod
    def of(cls, value: Any) -> Self:
        shape, dtype = form(value)
        recording().findings.passes_on_numpys |= id(value) in recording().origins.numpy_numbers
        return cls(tuple(map(recording().sizes.dim, shape)), dtype, not isinstance(value, Tensor))

    def joined(self, other: "Column", forced: bool = False) -> "Column | None":
        """A number goes with another, and with a tensor of rank 0 that can hold it."""
        if self.shape != other.shape or not (self.dtype == other.dtype or self.is_number or other.is_number):
            return None
        if self.is_number == other.is_number:
            return self._replace(dtype=torch.promote_types(self.dtype, other.dtype))
        number, tensor = (self, other) if self.is_number else (other, self)
        may_mix = forced or not recording().takes(Precaution.NUMBERS_APART_FROM_TENSORS)
        return tensor if may_mix and torch.can_cast(number.dtype, tensor.dtype) else None

    def in_one_variable(self, other: "Column", forced: bool = False) -> "Column | None":
        """A variable, unlike a stack, can hold an int and a float as two cases."""
        are_apart = self.is_number and other.is_number and recording().takes(Precaution.KINDS_OF_NUMBER_APART)
        return None if are_apart and self != other and not forced else self.joined(other, forced)


@dataclass(frozen=True)
class _Tags:
    """A stack that stands for labels, and so is no tensor to compute with."""

    stack: Tensor


register_pytree_node(_Tags, lambda tags: ([tags.stack], None), lambda parts, _: _Tags(*parts))


def _is_label(value: Any) -> bool:
    return all(isinstance(x, str | Enum | None) for _, x in cases_of(value))


def _tag(label: Any) -> int:
    tags = recording().findings.tags
    return tags.setdefault((type(label), label), len(tags))


@dataclass(frozen=True)
class _Optional:
    """The stacks of items that may be None, which hold zeros where they are."""

    are_present: Tensor
    stacks: Any = None


register_pytree_node(
    _Optional,
    lambda each: ([x for x in (each.are_present, each.stacks) if x is not None], None),
    lambda parts, _: _Optional(*parts),
)


@dataclass(frozen=True)
class Item:
    structure: Any  # None while each has been None
    parts: tuple[Column, ...]
    labels: tuple[frozenset[int], ...]  # for each part that is a string, an enum or None, the tags that it may hold
    are_promoted: tuple[bool, ...]  # likewise, whether it is a number of several types
    may_be_none: bool = False

    @property
    def columns(self) -> tuple[Column, ...]:
        return (*self.parts, *[Column((), torch.bool, True)] * self.may_be_none)

    @property
    def is_plain(self) -> bool:
        """Whether its stacks can be computed with."""
        return not self.may_be_none and not any(self.labels)

    @staticmethod
    def of(values: Sequence[Any]) -> "Item | None":
        """None if they are not all alike, or are no tensors, numbers, labels or tuples of those."""
        found = None
        for value in values:
            try:
                with recording().inside(Region()):  # only a trial
                    item = Item._of_one(value.at(0) if isinstance(value, SymbolicList) else value)
            except Refused:
                return None
            if item is None or (found := item.joined(found or item)) is None:
                return None
        return found

    @staticmethod
    def _of_one(value: Any) -> "Item | None":
        is_present, value = _apart_from_none(value)
        if is_present is False:
            return Item(None, (), (), (), True)
        parts, structure = tree_flatten(value)
        parts = [0.0 if isinstance(x, Reading) else x for x in parts]
        recording().suggest(Precaution.RECORDS_IN_PARTS, any(map(is_users_record, parts)))
        if not parts or not all(fits_a_tensor(part) or _is_label(part) for part in parts):
            return None
        labels = [frozenset() if fits_a_tensor(x) else frozenset(_tag(y) for _, y in cases_of(x)) for x in parts]
        columns = [Column.of(x if fits_a_tensor(x) else 0) for x in parts]
        return Item(
            structure, tuple(columns), tuple(labels), tuple(map(is_promoted_number, parts)), is_present is not True
        )

    def joined(self, other: "Item") -> "Item | None":
        if self.structure is None or other.structure is None:
            return replace(other if self.structure is None else self, may_be_none=True)
        if self.structure != other.structure or list(map(bool, self.labels)) != list(map(bool, other.labels)):
            return None
        parts = [a.joined(b) for a, b in zip(self.parts, other.parts, strict=True)]
        labels = tuple(a | b for a, b in zip(self.labels, other.labels, strict=True))
        columns = zip(self.parts, other.parts, self.are_promoted, other.are_promoted, strict=True)
        are_promoted = tuple(a.is_number and b.is_number and (a != b or any(were)) for a, b, *were in columns)
        joined = Item(
            self.structure, tuple(filter(None, parts)), labels, are_promoted, self.may_be_none or other.may_be_none
        )
        return None if None in parts else joined

    def stacks(self, values: Sequence[Any]) -> list[Tensor]:
        if not values:
            return self.zeros(0)
        columns = zip(*(self._repeated_rows(list(same)) for _, same in groupby(values, key=id)), strict=True)
        stacks = [recording().may_alias(torch.cat(rows), *rows) for rows in columns]
        tensors = [id(x) for x in tree_leaves(list(values)) if isinstance(x, Tensor)]
        for stack in stacks if len(set(tensors)) < len(tensors) else ():
            recording().mark(ReadOnly("an item of a list that may hold it twice. Write `item = item * gain`."), [stack])
        return stacks

    def _repeated_rows(self, same: list[Any]) -> list[Tensor]:
        """As `[0.0] * n` holds one item many times."""
        stacks = self._rows(same[0])
        return [recording().may_alias(torch.cat([x] * len(same)), x) for x in stacks] if same[1:] else stacks

    def _rows(self, value: Any) -> list[Tensor]:
        """The stacks of one item, or of a run."""
        count = length_of([value])
        if not isinstance(value, SymbolicList):
            is_present, some = _apart_from_none(value)
            present = boxed(is_present).unsqueeze(0) if self.may_be_none else None
        elif isinstance(some := value.whole(), _Optional):
            present, some = some.are_present, some.stacks
        else:
            present = None
        if some is None:
            rows = self.zeros(count)[:-1]
        else:
            parts = tree_leaves(some if isinstance(value, SymbolicList) else as_item(some))
            rows = [_boxed(part, column.dtype) for part, column in zip(parts, self.parts, strict=True)]
            rows = rows if isinstance(value, SymbolicList) else [row.unsqueeze(0) for row in rows]
        return [*rows, ~self.zeros(count)[-1] if present is None else present] if self.may_be_none else rows

    def whole(self, stacks: Sequence[Tensor]) -> Any:
        """The stacks in the form of one item."""
        parts = [_Tags(stack) if tags else stack for stack, tags in zip(stacks, self.labels, strict=False)]
        some = None if self.structure is None else tree_unflatten(parts, self.structure)
        return _Optional(stacks[-1], some) if self.may_be_none else some

    def zeros(self, length: Dim) -> list[Tensor]:
        number = recording().sizes.number
        return [torch.zeros([number(n) for n in (length, *x.shape)], dtype=x.dtype) for x in self.columns]

    def unavailable(self, length: Dim, reason: str) -> SymbolicList:
        """A run that is refused if a result depends on its items."""
        number = recording().sizes.number
        forms = [([number(n) for n in (length, *x.shape)], x.dtype) for x in self.columns]
        return self.run([recording().unavailable(reason, each) for each in forms], length)

    def run(self, stacks: Sequence[Tensor], length: Dim) -> SymbolicList:
        """The first rows of the stacks."""

        def at(index: Dim) -> Any:
            rows = [view(stack, Window(0, index)) for stack in stacks]
            values = [row.item() if column.is_number else row for row, column in zip(rows, self.columns, strict=True)]
            kinds = zip(values, self.labels, self.are_promoted, strict=False)
            parts = [_label(x, tags) if tags else as_promoted(x, is_promoted) for x, tags, is_promoted in kinds]
            item = None if self.structure is None else read_item(parts, self.structure)
            return one_of([(values[-1], item), (torch.sym_not(values[-1]), None)]) if self.may_be_none else item

        return SymbolicList(length, at, lambda: self.whole([view(x, Window(0, 0, length)) for x in stacks]))


def _apart_from_none(value: Any) -> tuple[Any, Any]:
    """Whether it is other than None, and what it is then."""
    others = [(holds, each) for holds, each in cases_of(value) if each is not None]
    if len(others) == len(cases_of(value)):
        return True, narrowed(value)
    return (reduce(either, [holds for holds, _ in others]), one_of(others)) if others else (False, None)


def _boxed(part: Any, dtype: torch.dtype) -> Tensor:
    if isinstance(part, Reading):
        return part._tensor(dtype)
    if not _is_label(part):
        return boxed(part, dtype)
    tags = [boxed(holds, dtype) * _tag(label) for holds, label in cases_of(part)]
    return sum(tags[1:], tags[0])


def _label(tag: Any, possible: frozenset[int]) -> Any:
    return one_of((tag == n, label) for (_, label), n in recording().findings.tags.items() if n in possible)
