"""Run a source model on made-up inputs at several sizes, to learn what its export must give."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from deploykit.errors import DeploykitError
from deploykit.graph.reference import Run
from deploykit.samples import Arrays, Tensor
from deploykit.symbolic.axes import is_batch

Sizes = dict[str, int]
_LENGTHS_TO_TRY = (8, 64, 512, 4096)  # convolutions and STFTs have a least length
_LONG = 259  # passes the thresholds and strides that short sequences do not reach
_LONGEST_EXAMPLE = 16_384
_MOST_ELEMENTS = 1 << 21


class CannotRun(DeploykitError):
    """The source refused every input that could be made up for it."""


class _Style(Enum):
    """From the most searching inputs to the ones that a model is surest to take."""

    RAGGED = auto()  # random values; every length is short of the sequence
    SORTED = auto()  # and the lengths descend
    FULL = auto()  # and the first row is full
    TAME = auto()  # the example repeated, or else positive numbers and ones


@dataclass(frozen=True)
class Probe:
    sizes: Sizes
    feeds: Arrays
    results: Arrays


def observed_shape(name: str, probes: Sequence[Probe]) -> list[int | str | None]:
    """Each axis of an input or result: the number or the run-time size that it always was, or else None."""
    rank = (probes[0].feeds | probes[0].results)[name].ndim
    probes = [probe for probe in probes if (probe.feeds | probe.results)[name].ndim == rank]
    sizes = {tuple(probe.sizes[size] for probe in probes): size for size in reversed(probes[0].sizes)}
    shapes = [(probe.feeds | probe.results)[name].shape for probe in probes]
    return [seen[0] if len(set(seen)) == 1 else sizes.get(seen) for seen in zip(*shapes, strict=False)]


@dataclass(frozen=True)
class Prober:
    inputs: Sequence[Tensor]
    run: Run
    example: Arrays  # real values for any of the inputs, at any sizes
    limits: Mapping[str, int]

    def probes(self, must_vary: Sequence[str] | None = None) -> list[Probe]:
        """One at usual sizes; then each size at 1, odd, doubled and long, wherever the source takes that.

        It is an error if a size takes one value only: any size, or one of `must_vary` if that is given.
        """
        probes = [first := self.first()]
        refusals: dict[str, CannotRun] = {}
        for group in self._groups(first.sizes):
            usual = first.sizes[group[0]]
            tried = {self._limited(group[0], n) for n in (1, usual + 3 | 1, 2 * usual)} - {usual}
            long = self._limited(group[0], _LONG)
            if (
                long > 2 * usual
                and self._may_be_long(group)
                and self._is_small(first.sizes | dict.fromkeys(group, long))
            ):
                tried.add(long)
            for value in sorted(tried):
                try:
                    probes.append(self.at(first.sizes | dict.fromkeys(group, value)))
                except CannotRun as refusal:
                    refusals |= dict.fromkeys(group, refusal)
        for name in first.sizes if must_vary is None else must_vary:
            if name in refusals and len({probe.sizes[name] for probe in probes}) == 1:
                raise DeploykitError(
                    f"{name} is a run-time size, but the source runs only at {name} = {first.sizes[name]}: "
                    f"{refusals[name]} Name {name} in the [shape] of every input that shares it, or make it a number."
                )
        return probes

    def first(self) -> Probe:
        refusals = []
        for sizes in self._usual_sizes():
            try:
                return self.at(sizes)
            except CannotRun as refusal:
                refusals.append(refusal)
        raise CannotRun(
            f"the source cannot be used: {refusals[0]} Check [shape] and [dtype], or give real inputs as `example`."
        ) from refusals[0]

    def at(self, sizes: Sizes) -> Probe:
        for style in _Style:
            random = np.random.default_rng(list(sizes.values()))
            feeds = {tensor.name: self._filled(tensor, sizes, style, random) for tensor in self.inputs}
            try:
                results = self.run(feeds)
                spoiled = np.all if style is _Style.TAME else np.any
                if any(x.dtype.kind == "f" and x.size and spoiled(np.isnan(x)) for x in results.values()):
                    raise ValueError("its results are NaN")
                return Probe(sizes, feeds, results)
            except Exception as error:  # the source is the user's code
                cause = error
        given = ", ".join(f"{name} {array.dtype}{list(array.shape)}" for name, array in feeds.items())
        raise CannotRun(f"given {given}, {str(cause).strip().rstrip('.')}.") from cause

    def _usual_sizes(self) -> Iterator[Sizes]:
        """Distinct and above 1 if possible, so that a trace can mistake no size for another or for a broadcast."""
        names = list(dict.fromkeys(dim for tensor in self.inputs for dim in tensor.shape if isinstance(dim, str)))
        leading = {str(tensor.shape[0]) for tensor in self.inputs if len(tensor.shape) > 1}
        seen = {
            dim: min(size, _LONGEST_EXAMPLE)
            for tensor in self.inputs
            if tensor.name in self.example
            for dim, size in zip(tensor.shape, self.example[tensor.name].shape, strict=False)
            if isinstance(dim, str)
        }
        choices = []
        for length in _LENGTHS_TO_TRY:
            # Only one size grows long when there are several, or the inputs would be huge.
            rows = {name: 2 for name in names if is_batch(name) or (name in leading and length > 8 and names[1:])}
            distinct = {name: length + 4 * index for index, name in enumerate(names)} | rows
            equal = dict.fromkeys(names, length) | rows
            choices += [distinct | {name: max(size, 2) for name, size in seen.items()}, equal | seen, distinct, equal]
            choices += [equal | dict.fromkeys(rows.keys() | (leading & equal.keys()), 1)]
        limited = [{name: self._limited(name, size) for name, size in sizes.items()} for sizes in choices]
        for sizes in {tuple(sizes.values()): sizes for sizes in limited}.values():
            if sizes == limited[0] or self._is_small(sizes):
                yield sizes

    def _groups(self, sizes: Sizes) -> list[tuple[str, ...]]:
        """Each size alone. But sizes that are declared apart may have to be equal: those of one axis, or all."""
        axes = {dim: axis for tensor in self.inputs for axis, dim in enumerate(tensor.shape)}
        equal = [tuple(name for name in sizes if sizes[name] == value) for value in sizes.values()]
        aligned = [tuple(name for name in group if axes[name] == axes[lead]) for group in equal for lead in group]
        return list(dict.fromkeys([*((name,) for name in sizes), *aligned, *equal]))

    def _may_be_long(self, group: Sequence[str]) -> bool:
        """Not two axes of one input at once: a batch of that many, with attention, would take gigabytes."""
        return not is_batch(group[0]) and all(len(set(group) & set(tensor.shape)) < 2 for tensor in self.inputs)

    def _is_small(self, sizes: Sizes) -> bool:
        return all(np.prod(self._shape(tensor, sizes)) <= _MOST_ELEMENTS for tensor in self.inputs)

    def _limited(self, name: str, size: int) -> int:
        return min(size, self.limits.get(name, size))

    def _shape(self, tensor: Tensor, sizes: Sizes) -> tuple[int, ...]:
        return tuple(sizes[dim] if isinstance(dim, str) else dim for dim in tensor.shape)

    def _filled(self, tensor: Tensor, sizes: Sizes, style: _Style, random: np.random.Generator) -> np.ndarray:
        shape, kind = self._shape(tensor, sizes), np.dtype(tensor.dtype).kind
        example = self.example.get(tensor.name)
        if example is not None and example.ndim == len(shape) and example.size:
            repeated = example[np.ix_(*(np.arange(n) % old for n, old in zip(shape, example.shape, strict=True)))]
        else:
            example, repeated = None, random.uniform(0.1, 1, shape) if kind == "f" else np.ones(shape)
        # An integer per row may be a length. If it is not, the source refuses it or takes it all the same.
        longest = min((n for name, n in sizes.items() if name not in tensor.shape and not is_batch(name)), default=0)
        if style is _Style.TAME:
            array = repeated
        elif kind == "f" and example is not None and example.std() > 0:
            array = repeated + random.normal(0, example.std() / 4, shape)
        elif kind == "f":
            array = random.normal(0, 0.5, shape)
        elif kind != "b" and len(shape) <= 1 and longest:
            array = _lengths(int(np.prod(shape)), longest, style, random).reshape(shape)
        else:
            array = random.choice([0, 1] if example is None else example.ravel(), shape)
        return np.asarray(array, tensor.dtype, order="C")


def _lengths(rows: int, longest: int, style: _Style, random: np.random.Generator) -> np.ndarray:
    lengths = np.sort(random.integers(1, max(longest, 2), rows))
    if style is _Style.FULL:
        lengths[-1] = longest
    return np.roll(lengths, rows // 3) if style is _Style.RAGGED else lengths[::-1]
