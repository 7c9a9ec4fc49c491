"""Run a source model on made-up inputs at several sizes, to learn what its export must give."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from deploykit.errors import DeploykitError
from deploykit.graph.made_up import Domain, Style, made_up, shape_at
from deploykit.graph.reference import Run
from deploykit.recipe import Recipe
from deploykit.samples import Arrays, Tensor
from deploykit.symbolic.axes import is_batch

Sizes = dict[str, int]
# Names of dynamic dimensions that change together.
Group = tuple[str, ...]
_SHORT = 8
_LENGTHS_TO_TRY = (_SHORT, 64, 512, 4096, 32_768)  # convolutions and STFTs have a least length
_LONG = 259  # passes the thresholds and strides that short sequences do not reach
_LONGEST_EXAMPLE = 16_384
_MOST_ELEMENTS = 1 << 21


class CannotRun(DeploykitError):
    """The source refused every input that could be made up for it."""


@dataclass(frozen=True)
class Probe:
    sizes: Sizes
    feeds: Arrays
    results: Arrays
    style: Style = Style.RAGGED  # of the values that the source took

    def shape_of(self, name: str) -> tuple[int, ...]:
        return (self.feeds | self.results)[name].shape


def observed_shape(name: str, probes: Sequence[Probe]) -> list[int | str | None]:
    """Each axis of an input or result: the number or the dynamic dimension that it always was, or else None."""
    rank = len(probes[0].shape_of(name))
    probes = [probe for probe in probes if len(probe.shape_of(name)) == rank]
    shape: list[int | str | None] = []
    for axis in range(rank):
        seen = [probe.shape_of(name)[axis] for probe in probes]
        alike = (size for size in probes[0].sizes if [probe.sizes[size] for probe in probes] == seen)
        shape.append(seen[0] if len(set(seen)) == 1 else next(alike, None))
    return shape


def source_limits(recipe: Recipe) -> dict[str, int]:
    """A stream's limit is that of one chunk. The source takes the whole sequence."""
    return {name: limit for name, limit in recipe.limit.items() if name != recipe.stream}


@dataclass(frozen=True)
class Prober:
    inputs: Sequence[Tensor]
    run: Run
    example: Arrays  # real values for any of the inputs, at any sizes
    limits: Mapping[str, int]
    # False for sizes that leave a layer too few frames. What a runtime does there is no truth to check against.
    long_enough: Callable[[Sizes], bool] = lambda sizes: True

    def probes(self, must_vary: Sequence[str] | None = None) -> list[Probe]:
        """One at usual sizes; then each size at its least, odd, doubled and long, wherever the source takes that.

        It is an error if a size takes one value only: any size, or one of `must_vary` if that is given.
        """
        probes = [first := self.first()]
        refusals: dict[str, CannotRun] = {}
        for group in self._groups(first.sizes):
            for value in self._other_values(group, first.sizes):
                try:
                    probes.append(self.at(first.sizes | dict.fromkeys(group, value)))
                except CannotRun as refusal:
                    refusals |= dict.fromkeys(group, refusal)
        for name in first.sizes if must_vary is None else must_vary:
            if name in refusals and all(probe.sizes[name] == first.sizes[name] for probe in probes):
                raise DeploykitError(
                    f"{name} is a dynamic dimension, but the source runs only at {name} = {first.sizes[name]}: "
                    f"{refusals[name]} Name {name} in the [shape] of every input that shares it, or make it a number."
                )
        return probes

    def first(self) -> Probe:
        refusals = []
        for sizes in filter(self.long_enough, self._usual_sizes()):
            try:
                return self.at(sizes)
            except CannotRun as refusal:
                refusals.append(refusal)
        cause = refusals[0] if refusals else CannotRun("its layers need a longer input than any that was tried.")
        raise CannotRun(
            f"the source cannot be used: {cause} Check [shape], [limit] and [dtype], or give real inputs as `example`."
        ) from cause

    def at(self, sizes: Sizes, *seed: int) -> Probe:
        """With the most searching values that the source takes."""
        for style in Style:
            feeds = self.feeds(sizes, style, np.random.default_rng([*sizes.values(), *seed]))
            try:
                results = self.run(feeds)
                _refuse_nans(results, style)
                return Probe(sizes, feeds, results, style)
            except Exception as error:  # the source is the user's code
                cause = error
        given = ", ".join(f"{name} {array.dtype}{list(array.shape)}" for name, array in feeds.items())
        raise CannotRun(f"given {given}, {str(cause).strip().rstrip('.')}.") from cause

    def feeds(self, sizes: Sizes, style: Style, random: np.random.Generator) -> Arrays:
        return {x.name: made_up(x, sizes, Domain(self.example.get(x.name)), style, random) for x in self.inputs}

    def _usual_sizes(self) -> Iterator[Sizes]:
        """The choices for the first probe, best first."""
        tried: list[Sizes] = []
        for length in _LENGTHS_TO_TRY:
            for choice in self._choices_near(length):
                sizes = {name: self._limited(name, size) for name, size in choice.items()}
                if sizes not in tried and (not tried or self._is_small(sizes)):
                    tried.append(sizes)
                    yield sizes

    def _choices_near(self, length: int) -> list[Sizes]:
        """Distinct and above 1 if possible, so that a trace can mistake no size for another or for a broadcast."""
        names = list(dict.fromkeys(dim for tensor in self.inputs for dim in tensor.shape if isinstance(dim, str)))
        leading = [name for name in names if any(x.shape[0] == name for x in self.inputs if len(x.shape) > 1)]
        kept_small = [name for name in names if is_batch(name)]
        if length > _SHORT and len(names) > 1:  # or the inputs would be huge
            kept_small += leading
        small, example = dict.fromkeys(kept_small, 2), self._example_sizes()
        distinct = {name: length + 4 * index for index, name in enumerate(names)} | small
        equal = dict.fromkeys(names, length) | small
        return [
            distinct | {name: max(size, 2) for name, size in example.items()},
            equal | example,
            distinct,
            equal,
            equal | dict.fromkeys([*kept_small, *leading], 1),
        ]

    def _example_sizes(self) -> Sizes:
        sizes = {}
        for tensor in (tensor for tensor in self.inputs if tensor.name in self.example):
            for dim, size in zip(tensor.shape, self.example[tensor.name].shape, strict=False):
                if isinstance(dim, str):
                    sizes[dim] = min(size, _LONGEST_EXAMPLE)
        return sizes

    def _groups(self, sizes: Sizes) -> list[Group]:
        """Each size alone. But sizes that are declared apart may have to be equal: those of one axis, or all."""
        axis_of = {dim: axis for tensor in self.inputs for axis, dim in enumerate(tensor.shape)}
        alone: list[Group] = [(name,) for name in sizes]
        equal = [tuple(other for other in sizes if sizes[other] == sizes[name]) for name in sizes]
        on_one_axis = [
            tuple(other for other in group if axis_of[other] == axis_of[name]) for group in equal for name in group
        ]
        return list(dict.fromkeys([*alone, *on_one_axis, *equal]))

    def _other_values(self, group: Group, usual: Sizes) -> list[int]:
        def sizes_at(value: int) -> Sizes:
            return usual | dict.fromkeys(group, value)

        now, long = usual[group[0]], self._limited(group[0], _LONG)
        least = bisect_left(range(now), True, lo=1, key=lambda value: self.long_enough(sizes_at(value)))
        odd = (now + 3) | 1
        values = {self._limited(group[0], value) for value in (least, odd, 2 * now)}
        if long > 2 * now and self._may_be_long(group) and self._is_small(sizes_at(long)):
            values.add(long)
        return [value for value in sorted(values - {now}) if self.long_enough(sizes_at(value))]

    def _may_be_long(self, group: Group) -> bool:
        """Not two axes of one input at once: a batch of that many, with attention, would take gigabytes."""
        return not is_batch(group[0]) and all(len(set(group) & set(tensor.shape)) < 2 for tensor in self.inputs)

    def _is_small(self, sizes: Sizes) -> bool:
        return all(math.prod(shape_at(tensor, sizes)) <= _MOST_ELEMENTS for tensor in self.inputs)

    def _limited(self, name: str, size: int) -> int:
        return min(size, self.limits.get(name, size))


def _refuse_nans(results: Arrays, style: Style) -> None:
    """A model may give some NaNs by design, so the last style asks only that not all are."""
    spoiled = np.all if style is Style.TAME else np.any
    if any(x.dtype.kind == "f" and x.size and spoiled(np.isnan(x)) for x in results.values()):
        raise ValueError("its results are NaN")
