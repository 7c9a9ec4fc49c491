"""Turn the calls that a model was seen to get into samples: find its state, and where each stream starts."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from threading import Lock

import numpy as np

from deploykit.samples.arguments import Argument, merged
from deploykit.samples.batch_axis import axes_of_length
from deploykit.samples.interface import Arrays, stacked
from deploykit.samples.layout import FedBack, SampleLayout
from deploykit.samples.results import PREFIX
from deploykit.samples.sources import save_arrays
from deploykit.support.spool import Spool

# Values are compared by their digests. Zeros of any shape have the digest of no value at all, such as None.
Digests = dict[str, int]
ZERO = 0
_WRITTEN = (
    "holds a state that the method changes and does not return. Return its new value too, or keep it in an attribute"
)


def digests(arrays: Mapping[str, np.ndarray]) -> Digests:
    return {name: hash(x.tobytes()) for name, x in arrays.items() if x.any()}


@dataclass(frozen=True)
class CallDigests:
    inputs: Digests
    outputs: Digests
    # What the model holds in attributes.
    before: Digests = field(default_factory=dict)
    after: Digests = field(default_factory=dict)
    left: Digests = field(default_factory=dict)  # in its arguments


class SampleRecording:
    def __init__(self) -> None:
        self.method = ""
        self.named_results = self.low_precision = False
        self.repeatable = True  # the same calls would give the same results again
        self.passed: set[str] = set()  # the parameters that any call gave a value
        self.batch_axes: dict[str, int] = {}  # of the inputs, counted from the end, if the first call showed them
        self._arguments: tuple[Argument, ...] = ()
        self._calls: list[CallDigests] = []
        self._arrays: Spool[tuple[Arrays, Arrays, Arrays]] = Spool()  # each call's tensors, numbers and results
        self._forms: dict[str, tuple[str, tuple[int, ...]]] = {}  # each input's type and shape, when first given
        self._always_given: set[str] = set()
        self._rows = 1
        self._lock = Lock()

    def __len__(self) -> int:
        return len(self._calls)

    def add(
        self,
        given: Arrays,
        results: Arrays,
        arguments: Sequence[Argument] = (),
        attributes: tuple[Digests, Digests] = ({}, {}),
        left: Arrays | None = None,
    ) -> None:
        """`given` has the numbers among the `arguments` too, and `left` has them all as they are after the call.

        `attributes` are those before and after the call.
        """
        plain = {part.name for argument in arguments for part in argument.walk() if part.kind != "input"}
        inputs = {name: x for name, x in given.items() if name not in plain}
        with self._lock:
            if not self._calls:
                self._rows = next((given[name].shape[axis] for name, axis in self.batch_axes.items()), 1)
            self._arguments = merged(self._arguments, arguments) if self._calls else tuple(arguments)
            self._always_given = self._always_given & inputs.keys() if self._calls else set(inputs)
            self._forms = {name: (x.dtype.name, x.shape) for name, x in inputs.items()} | self._forms
            self._arrays.append((inputs, {name: x for name, x in given.items() if name in plain}, results))
            self._calls.append(CallDigests(digests(inputs), digests(results), *attributes, digests(left or {})))

    def write(self, folder: Path, streams: bool) -> None:
        """Without `streams`, each call is a sample, and its state is among its inputs."""
        state = self._fed_back() if streams else {}
        kept = self._kept()
        arguments = [argument.with_state(state) for argument in self._arguments if argument.name in self.passed]
        written = self._written() if streams else set()
        arguments = [x.replaced("refused", _WRITTEN) if written & set(x.inputs()) else x for x in arguments]
        numbers = {x.name: str(x.value) for argument in arguments for x in argument.walk() if x.kind == "number"}
        is_stream = streams and bool(state or kept)
        if is_stream:
            samples = self._stacked(state, kept, numbers)
        else:
            samples = (self._arrays_of(index, numbers) for index in range(len(self)))
        for number, (inputs, results) in enumerate(samples):
            results = results if self.repeatable and (is_stream or not kept) else {}
            layout = SampleLayout.of(
                recorded=True,
                stream=is_stream,
                batch_axes=[self.batch_axes.get(name) for name in inputs],
                state=state,
                method=self.method,
                arguments=arguments,
                kept_state=bool(kept),
                has_results=bool(results),
                named_results=self.named_results,
                low_precision=self.low_precision,
            )
            arrays = inputs | {PREFIX + name: x for name, x in results.items()}
            save_arrays(folder / f"{number:03}.npz", arrays, layout.comment())

    def first_attributes(self) -> Digests | None:
        """Those that the module had when its streams started, or in every call."""
        if not (kept := self._kept()):
            return self._calls[0].before if len({frozenset(call.before.items()) for call in self._calls}) == 1 else None
        streams = self._streams(self._fed_back(), kept)
        reset = _reset_state([start for start, _ in streams])
        return self._calls[next((calls[0] for start, calls in streams if start == reset), 0)].before

    def _kept(self) -> list[str]:
        return sorted({name for call in self._calls for name, _ in call.before.items() ^ call.after.items()})

    def _written(self) -> set[str]:
        """The inputs that most often take what a call left in its own arguments, and did not return."""
        left, taken = set[tuple[str, int]](), Counter[str]()
        for call in self._calls:
            taken.update(name for name, _ in left & call.inputs.items())
            left |= {(name, x) for name, x in call.left.items() - call.inputs.items() if x not in call.outputs.values()}
        return {name for name, count in taken.items() if 2 * count > len(self)}

    def _arrays_of(self, index: int, numbers: Mapping[str, str]) -> tuple[Arrays, Arrays]:
        """A call's inputs and results. `numbers` has the dtype of each number that is an input."""
        inputs, plain, results = self._arrays[index]
        return inputs | {name: x.astype(numbers[name]) for name, x in plain.items() if name in numbers}, results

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
        if state and state.keys() >= self._always_given:  # it generates from its own results, which are then its data
            del state[min(state, key=lambda name: state[name].starts_at_zero)]
        return state

    def _for_one_row(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """A state's batch is most often its last axis but one."""
        axis = max((axis for axis in axes_of_length(shape, self._rows) if axis < -1), default=None)
        return tuple(1 if each == axis else length for each, length in enumerate(shape, -len(shape)))

    def _streams(self, state: dict[str, FedBack], kept: list[str]) -> list[tuple[tuple[int, ...], list[int]]]:
        """Each one's first state and calls. A call goes on with the stream that left the state which it finds."""
        streams: list[tuple[tuple[int, ...], list[int]]] = []
        waiting = defaultdict[tuple[int, ...], list[list[int]]](list)
        for index, call in enumerate(self._calls):
            found = [call.inputs.get(name, ZERO) for name in state] + [call.before.get(name, ZERO) for name in kept]
            left = [call.outputs.get(s.output, ZERO) for s in state.values()] + [call.after.get(n, ZERO) for n in kept]
            if alike := waiting.get(tuple(found)):
                stream = alike.pop()
            else:
                streams.append((tuple(found), stream := []))
            stream.append(index)
            waiting[tuple(left)].append(stream)
        return streams

    def _stacked(
        self, state: dict[str, FedBack], kept: list[str], numbers: Mapping[str, str]
    ) -> Iterator[tuple[Arrays, Arrays]]:
        """One array holds only calls of one shape. A stream's last, shorter chunk is not worth a sample of its own."""
        streams, next_states = self._streams(state, kept), {each.output for each in state.values()}
        reset, sometimes_given = _reset_state([start for start, _ in streams]), self._forms.keys() - self._always_given
        for start, stream in streams:
            calls = [self._arrays_of(index, numbers) for index in stream]
            calls = [(_less(inputs, state), _less(results, next_states) or results) for inputs, results in calls]
            runs = [list(run) for _, run in groupby(calls, lambda call: _shapes(_less(call[0], sometimes_given)))]
            for run in runs[:-1] if len(runs) > 1 and len(runs[-1]) == 1 < len(runs[-2]) else runs:
                inputs, results = zip(*run, strict=True)
                # A sample starts from the first state, so it repeats the results only if the calls did too.
                yield stacked(inputs), stacked(results) if start == reset and run is runs[0] else {}


def _reset_state(starts: list[tuple[int, ...]]) -> tuple[int, ...] | None:
    """Zeros, or else what several streams start from. One alone may have begun before the recording did."""
    start, count = Counter(starts).most_common(1)[0]
    return next((each for each in starts if not any(each)), start if count > 1 else None)


def _less(arrays: Arrays, names: Container[str]) -> Arrays:
    return {name: x for name, x in arrays.items() if name not in names}


def _shapes(arrays: Arrays) -> dict[str, tuple[int, ...]]:
    return {name: x.shape for name, x in arrays.items()}
