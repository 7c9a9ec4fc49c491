"""Turn the calls that a model was seen to get into samples: find its state, and where each stream starts."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from threading import Lock

import numpy as np

from deploykit.samples.interface import Arrays
from deploykit.samples.layout import FedBack, Layout
from deploykit.samples.sources import save_arrays
from deploykit.spool import Spool

# Values are compared by their digests. Zeros of any shape have the digest of no value at all, such as None.
Digests = dict[str, int]
ZERO = 0


def digests(arrays: Mapping[str, np.ndarray]) -> Digests:
    return {name: hash(x.tobytes()) for name, x in arrays.items() if x.any()}


@dataclass(frozen=True)
class Call:
    inputs: Digests
    outputs: Digests
    # The tensors that the model holds in attributes.
    before: Digests = field(default_factory=dict)
    after: Digests = field(default_factory=dict)


class Recording:
    def __init__(self) -> None:
        self.batch_axes: dict[str, int] = {}  # of the inputs, counted from the end, if the first call showed them
        self._calls: list[Call] = []
        self._inputs: Spool[Arrays] = Spool()
        self._forms: dict[str, tuple[str, tuple[int, ...]]] = {}  # each input's type and shape, when first given
        self._rows = 1
        self._lock = Lock()

    def __len__(self) -> int:
        return len(self._calls)

    def add(self, inputs: Arrays, call: Call) -> None:
        with self._lock:
            if not self._calls:
                self._rows = next((inputs[name].shape[axis] for name, axis in self.batch_axes.items()), 1)
            self._forms = {name: (x.dtype.name, x.shape) for name, x in inputs.items()} | self._forms
            self._inputs.append(inputs)
            self._calls.append(call)

    def write(self, folder: Path, streams: bool) -> None:
        """Without `streams`, each call is a sample, and its state is among its inputs."""
        state = self._fed_back() if streams else {}
        kept = {name for call in self._calls for name, _ in call.before.items() ^ call.after.items() if streams}
        samples = self._stacked(state, sorted(kept)) if state or kept else self._inputs
        for number, arrays in enumerate(samples):
            axes = [self.batch_axes.get(name) for name in arrays]
            layout = Layout.of(recorded=True, stream=bool(state or kept), batch_axes=axes, state=state)
            save_arrays(folder / f"{number:03}.npz", arrays, layout.comment())

    def _fed_back(self) -> dict[str, FedBack]:
        """State is an input that only ever holds its first value, or what an earlier call gave."""
        first, givers = self._calls[0].inputs, defaultdict[int, set[str]](set)
        taken, others = defaultdict[str, set[int]](set), defaultdict[str, set[int]](set)
        for call in self._calls:
            for name in self._forms:
                digest = call.inputs.get(name, ZERO)
                (taken if digest in givers and digest != first.get(name) else others)[name].add(digest)
            for name, digest in call.outputs.items():
                givers[digest].add(name)
        state = {}
        for name, (dtype, shape) in self._forms.items():
            if len(taken[name]) > 1 and others[name] <= {ZERO, first.get(name)}:
                outputs = Counter(output for digest in taken[name] for output in sorted(givers[digest]))
                output = max(reversed(outputs), key=outputs.__getitem__)  # a cell may give its state as its result too
                one_row = self._for_one_row(shape)
                state[name] = FedBack(output=output, dtype=dtype, shape=one_row, starts_at_zero=ZERO in others[name])  # type: ignore[arg-type]
        if len(state) == len(self._forms):  # it generates from its own results, which are then its data
            del state[next(iter(state))]
        return state

    def _for_one_row(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """A state's batch is most often its last axis but one."""
        axis = next((axis for axis in reversed(range(len(shape) - 1)) if shape[axis] == self._rows), None)
        return tuple(1 if each == axis else length for each, length in enumerate(shape))

    def _streams(self, state: dict[str, FedBack], kept: list[str]) -> list[list[int]]:
        """A call goes on with the stream that left the state which it finds. So streams may take turns."""
        streams: list[list[int]] = []
        waiting = defaultdict[tuple[int, ...], list[list[int]]](list)
        for index, call in enumerate(self._calls):
            found = [call.inputs.get(name, ZERO) for name in state] + [call.before.get(name, ZERO) for name in kept]
            left = [call.outputs.get(s.output, ZERO) for s in state.values()] + [call.after.get(n, ZERO) for n in kept]
            if alike := waiting.get(tuple(found)):
                stream = alike.pop()
            else:
                streams.append(stream := [])
            stream.append(index)
            waiting[tuple(left)].append(stream)
        return streams

    def _stacked(self, state: dict[str, FedBack], kept: list[str]) -> Iterator[Arrays]:
        """One array holds only calls of one shape. A stream's last, shorter chunk is not worth a sample of its own."""
        for stream in self._streams(state, kept):
            calls = ({name: x for name, x in self._inputs[index].items() if name not in state} for index in stream)
            runs = [list(run) for _, run in groupby(calls, lambda call: {name: x.shape for name, x in call.items()})]
            for run in runs[:-1] if len(runs) > 1 and len(runs[-1]) == 1 < len(runs[-2]) else runs:
                yield {name: np.stack([call[name] for call in run]) for name in run[0]}
