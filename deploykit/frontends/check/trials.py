"""Made-up inputs that go where faults hide: silence, overload, rare integers and long streams."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, cycle, islice

import numpy as np
import onnx_ir as ir

from deploykit.frontends.check.graphs import at
from deploykit.frontends.check.judge import Trial
from deploykit.frontends.check.thresholds import Thresholds
from deploykit.frontends.probes import Probe, Prober
from deploykit.graph.edit import operator
from deploykit.graph.made_up import Domain, longest_length
from deploykit.samples import Arrays, Tensor
from deploykit.symbolic.axes import is_batch

QUIET, LOUD, OVERLOAD = 0.01, 6, 100  # times the usual level
_SHORTEST_STREAM = 12
_LARGEST_COUNT = 300  # for an integer that may say how much work to do
_MOST_TRIALS_OF_A_SET = 12

Level = Callable[[np.ndarray], np.ndarray]


@dataclass
class Trials:
    """They change the inputs that hold data, and leave each state as the probe or the stream has it."""

    prober: Prober
    probes: Sequence[Probe]
    thresholds: Thresholds
    data: dict[Tensor, ir.Value]
    random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def single_calls(self) -> Iterator[Trial]:
        if self.thresholds.may_never_end():
            return
        usual, longest = self.probes[0], max(self.probes, key=lambda x: sum(a.size for a in x.feeds.values()))
        if self._signals:
            for name, level in self._levels().items():
                yield Trial(f" on {name}{at(usual.sizes)}", [self._at_level(usual.feeds, level)], extreme=True)
            where = f" on stretches of silence and overload{at(longest.sizes)}"
            yield Trial(where, [self._in_stretches(longest.feeds)], extreme=True)
        for tensor in self.data:
            for values in chain(self._integers(tensor, usual), self._marked(tensor, usual)):
                where = f" with {tensor.name!r} from {values.min()} to {values.max()}{at(usual.sizes)}"
                yield Trial(where, [usual.feeds | {tensor.name: values}], extreme=True)

    def streams(self, count: int, sizes_may_change: bool) -> Iterator[Trial]:
        """Each stretch outlasts a counter that takes `count` calls."""
        long = max(count + 3, _SHORTEST_STREAM)
        short = sorted(self.probes, key=lambda probe: sum(probe.sizes.values()))[:3]
        probes = cycle([self.probes[0], *short] if sizes_may_change else self.probes[:1])
        yield Trial(" in a stream", [self._call(probe) for probe in islice(probes, long)])
        if self.thresholds.may_never_end():
            return
        levels = {"usual": lambda x: x} | self._levels()
        for name, stretches in {
            "silence": {"usual": 3, "loud input": 3, "silence": long, "quiet input": 3},
            "overload": {"loud input": 2, "positive overload": long, "negative overload": 3, "overload": 3},
        }.items():
            plan = [levels[level] for level, calls in stretches.items() if level in levels for _ in range(calls)]
            if self._signals and name in levels:
                calls = [self._at_level(self._call(self.probes[0]), level) for level in [*plan, *[levels["usual"]] * 3]]
                yield Trial(f" in a stream with a stretch of {name}", calls, extreme=True)

        if flags := [tensor.name for tensor in self.data if tensor.dtype == "bool"]:
            for held in (False, True):
                calls = [self._call(self.probes[0]) for _ in range(long + 3)]
                calls[3:] = [call | {name: np.full_like(call[name], held) for name in flags} for call in calls[3:]]
                yield Trial(f" in a stream with {flags[0]!r} held {held}", calls, extreme=True)

    @cached_property
    def _signals(self) -> list[Tensor]:
        """The inputs that have a level: floats, and integers such as those of sound."""
        return [x for x, value in self.data.items() if _kind(x) == "f" or (len(x.shape) > 1 and _is_reading(x, value))]

    def _call(self, probe: Probe) -> Arrays:
        feeds = self.prober.feeds(probe.sizes, probe.style, self.random)
        return {tensor.name: feeds[tensor.name] for tensor in self.data}

    def _levels(self) -> dict[str, Level]:
        levels: dict[str, Level] = {"silence": np.zeros_like, "quiet input": lambda x: QUIET * x}
        if self.thresholds.work_grows_with_values():
            return levels
        above = 2 * self.thresholds.largest_level()
        return levels | {
            "loud input": lambda x: LOUD * x,
            "overload": lambda x: OVERLOAD * x,
            "positive overload": lambda x: LOUD * np.abs(x) + above,
            "negative overload": lambda x: -LOUD * np.abs(x) - above,
        }

    def _at_level(self, feeds: Arrays, level: Level) -> Arrays:
        changed = {}
        for tensor in self._signals:
            array = feeds[tensor.name]
            if _kind(tensor) == "f":
                with np.errstate(over="ignore"):
                    changed[tensor.name] = np.asarray(level(array), tensor.dtype)
            else:
                info = np.iinfo(tensor.dtype)
                noise = self.random.normal(0, min(info.max, 1 << 15) / 16, array.shape)
                changed[tensor.name] = level(noise).clip(info.min, info.max).astype(tensor.dtype)
        return feeds | changed

    def _in_stretches(self, feeds: Arrays) -> Arrays:
        """A burst near the start, and then silence nearly to the end."""
        levels, feeds = self._levels(), dict(feeds)
        loud, silent = self._at_level(feeds, levels.get("loud input", np.copy)), self._at_level(feeds, np.zeros_like)
        for tensor in (tensor for tensor in self._signals if tensor.shape):
            array, axis = feeds[tensor.name], _time_axis(tensor, feeds[tensor.name].shape)
            length = array.shape[axis]
            frame = np.arange(length).reshape(-1, *[1] * (array.ndim - 1 - axis))
            burst = min(length // 4, 4)
            stretches = [frame < burst, frame < 2 * burst, frame < length - max(burst // 2, 1)]
            feeds[tensor.name] = np.select(stretches, [array, loud[tensor.name], silent[tensor.name]], array)
        return feeds

    def _marked(self, tensor: Tensor, probe: Probe) -> Iterator[np.ndarray]:
        """Floats of which some are the very values that the graph looks for, such as a code for a missing reading."""
        array = probe.feeds[tensor.name]
        if _kind(tensor) == "f" and (marks := self.thresholds.compared_with(self.data[tensor])):
            marked = np.resize([*marks, *array.flat[: len(marks) + 1]], array.shape)
            yield marked.astype(tensor.dtype)

    def _integers(self, tensor: Tensor, probe: Probe) -> Iterator[np.ndarray]:
        """Each value at an edge, and then ever wider ranges. The source refuses those that it does not take."""
        dtype, value, shape = np.dtype(tensor.dtype), self.data[tensor], probe.feeds[tensor.name].shape
        domain, size = Domain.of(value, probe.sizes), math.prod(shape)
        if dtype.kind not in "iu":
            return
        least, most = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
        compared = [math.floor(n) + side for n in self.thresholds.compared_with(value) for side in (0, -1, 1)]
        ranges: list[tuple[int, int]] = []
        if domain.rows:
            least, most = 0, min(most, domain.rows - 1)
            ranges = [(least, most)]
        elif self.thresholds.work_grows_with_values():
            least, most = 0, min(most, 8)
        elif not longest_length(tensor, probe.sizes, domain):
            if dtype.itemsize > 2:
                widest = 1 << 24 if _is_reading(tensor, value) else _LARGEST_COUNT
                ranges = [(max(least, -widest), widest)]
            ranges = [(0, 7), (0, min(most, _LARGEST_COUNT)), *(ranges or [(least, most)])]
        edges = [n for n in dict.fromkeys([*compared, *(ranges[-1] if ranges else ())]) if least <= n <= most]
        for start in range(0, len(edges), size)[:_MOST_TRIALS_OF_A_SET]:
            yield np.resize(np.array(edges[start : start + size], dtype), shape)
        for low, high in ranges:
            yield self.random.integers(low, high, shape, dtype, endpoint=True)


def _time_axis(tensor: Tensor, shape: tuple[int, ...]) -> int:
    """The longest dynamic dimension but the batch, or else the longest axis before the last."""
    varying = [axis for axis, dim in enumerate(tensor.shape) if isinstance(dim, str) and not is_batch(dim)]
    before_last = [axis for axis, length in enumerate(shape[:-1]) if length > 1]
    return max(varying or before_last or [len(shape) - 1], key=shape.__getitem__)


def _kind(tensor: Tensor) -> str:
    return np.dtype(tensor.dtype).kind


def _is_reading(tensor: Tensor, value: ir.Value) -> bool:
    """Whether it holds integers that are only ever turned into floats, as those of sound or of a sensor are."""
    uses = [node for node, _ in value.uses() if operator(node) != "Shape"]
    to_float = (operator(x) == "Cast" and ir.DataType(x.attributes["to"].value).is_floating_point() for x in uses)
    return _kind(tensor) in "iu" and all(to_float)
