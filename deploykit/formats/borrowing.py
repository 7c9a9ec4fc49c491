"""How one dot product reads weights that were packed for another, so that a library holds them only once."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from deploykit.machines.isa.dots import Dot, Tir, Value


@dataclass(frozen=True)
class Borrowing:
    """The default changes nothing."""

    columns: tuple[int, ...] = ()  # the order of a step's activations, where that makes up for the weights' order
    order: tuple[int, ...] = ()  # of a step's weights, where it does not
    flips_sign: bool = False  # where only one of the two dot products adds 128 to each weight

    @classmethod
    def between(cls, packed_for: Dot, dot: Dot, lanes: int, flips_sign: bool) -> Self:
        places = np.arange(lanes * dot.depth).reshape(lanes, dot.depth)
        stored, wanted = packed_for.order_weights(places), dot.order_weights(places)
        if np.array_equal(stored, wanted):
            return cls(flips_sign=flips_sign)
        # Activations are shuffled once for all units, and weights on every load.
        columns = stored[np.argsort(wanted)].reshape(places.shape) - places[:, :1]
        if (columns == columns[0]).all() and columns.max() < dot.depth:
            return cls(columns=tuple(columns[0].tolist()), flips_sign=flips_sign)
        return cls(order=tuple(np.argsort(stored)[wanted].tolist()), flips_sign=flips_sign)

    def activations(self, tir: Tir, levels: Value) -> Value:
        if not self.columns:
            return levels
        steps = range(0, tir.lanes_of(levels), len(self.columns))
        return tir.shuffle([levels], [first + column for first in steps for column in self.columns])

    def weights(self, tir: Tir, loaded: Value) -> Value:
        ordered = tir.shuffle([loaded], self.order) if self.order else loaded
        return ordered ^ tir.like(ordered, -128) if self.flips_sign else ordered
