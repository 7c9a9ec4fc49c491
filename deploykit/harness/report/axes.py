"""A chart's axis, with round numbers on it."""

import math
from collections.abc import Iterable

TICKS = 5


class Axis:
    def __init__(self, values: Iterable[float | None], least_range: float = 0) -> None:
        known = [value for value in values if value is not None]
        middle = (min(known) + max(known)) / 2
        low, high = min(*known, middle - least_range / 2), max(*known, middle + least_range / 2)
        rough = (high - low) / TICKS or 1
        power = 10 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        first = math.floor(low / step)
        self.ticks = [step * i for i in range(first, max(math.ceil(high / step), first + 1) + 1)]

    def at(self, value: float) -> float:
        """How far along it a value lies, in percent."""
        return round(100 * (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]), 2)
