"""Keep track of how large the numbers in a list can be, so that a window which its own timestamps expire has a bound.

Nothing here is in the graph. `definitions.Peak` explains the idea.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from deploykit.frontends.pytorch.capture.tracing.definitions import AtMost, Definition, Either, Peak, Peaks, Stamp
from deploykit.frontends.pytorch.capture.tracing.recording import recording
from deploykit.frontends.pytorch.capture.tracing.sizes import WIDEST, is_whole
from deploykit.frontends.pytorch.capture.values.symbolic_lists import SymbolicList, length_of
from deploykit.frontends.pytorch.capture.values.trees import tree_leaves
from deploykit.symbolic.dims import Dim, Symbol

_MOST_STRETCHES = 32  # a longer list is a table, and no window


def peaks_of(items: Sequence[Any]) -> Peaks:
    if len(items) > _MOST_STRETCHES:
        return {}
    stretches = [(length_of([x]), x.peaks if isinstance(x, SymbolicList) else _numbers_in(x)) for x in items]
    places = sorted({place for _, peaks in stretches for place in peaks})
    return {place: Peak(tuple((length, peaks.get(place)) for length, peaks in stretches)) for place in places}


def merged_peaks(condition: Any, then: Sequence[Any], otherwise: Sequence[Any]) -> Peaks:
    """Of the items that one side of a branch or the other leaves."""
    sizes, a, b = recording().sizes, peaks_of(then), peaks_of(otherwise)
    peaks = {place: Symbol(-WIDEST, WIDEST) for place in sorted({*a, *b})}
    sizes.definitions |= {x: Either(sizes.dim(condition), (a.get(n), b.get(n))) for n, x in peaks.items()}
    return peaks


def carried_peaks(count: Dim, places: Sequence[int]) -> Peaks:
    """Of the list that has this count, which a loop or a call passes on."""
    return recording().sizes.peaks.setdefault(count, {place: Symbol(-WIDEST, WIDEST) for place in places})


def stamped(run: SymbolicList, peaks: Peaks) -> SymbolicList:
    """The same run, whose items are known to lie below those."""

    def at(index: Dim) -> Any:
        sizes = recording().sizes
        older, item = sizes.free, run.at(index)
        for place, number in _numbers_in(item).items():
            if place in peaks and isinstance(number, Symbol) and sizes.newer(older, number):
                sizes.definitions[number] = AtMost(Stamp(peaks[place], run.length - 1 - index))
        return item

    return replace(run, at=at, peaks=peaks) if peaks else run


def _numbers_in(item: Any) -> dict[int, Definition]:
    parts = enumerate(tree_leaves(item))
    return {n: recording().sizes.operand(x) for n, x in parts if is_whole(x) or isinstance(x, float | torch.SymFloat)}
