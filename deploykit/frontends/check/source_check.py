"""One graph against its source: at many sizes, on trials that aim at its thresholds, and on the real samples."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain, islice

import numpy as np
import onnx_ir as ir

from deploykit.errors import CheckFailed, DeploykitError
from deploykit.frontends.check.graphs import hold_to_probes
from deploykit.frontends.check.judge import ADVICE, Judge, Replay, Trial, tolerance_of
from deploykit.frontends.check.original import Original
from deploykit.frontends.check.thresholds import Thresholds
from deploykit.frontends.check.trials import Trials
from deploykit.frontends.interface import check_state, declare_observed, declare_state
from deploykit.frontends.probes import CannotRun, Probe, Prober, source_limits
from deploykit.frontends.source import Source
from deploykit.graph.facts import Facts
from deploykit.graph.reference import Reference, first_state
from deploykit.graph.shapes import tensors
from deploykit.passes.squeezes import keep_varying_axes
from deploykit.recipe import Recipe
from deploykit.samples import Arrays, Interface, Samples, Tensor
from deploykit.samples.inference import Stream
from deploykit.support import progress

_MOST_THRESHOLD_PROBES = 16


class ExportCheck:
    def __init__(self, model: ir.Model, source: Source, notes: list[str]) -> None:
        self.model, self.source, self.notes = model, source, notes
        self._inputs = tensors(model.graph.inputs, but=source.kept)
        self._data = tensors(model.graph.inputs, but=source.recipe.state)
        self._original = _original(model, source)
        self.probes: list[Probe] = []

    def on_made_up_inputs(self) -> list[Probe]:
        """This also settles the shapes that only a run shows."""
        model, recipe = self.model, self.source.recipe
        named = [dim for shape in recipe.shape.values() for dim in shape if isinstance(dim, str)]
        prober = Prober(
            self._inputs, self._first_call, self.source.example, source_limits(recipe), Facts(model).runs_at
        )
        with progress.working("Checking against the source"), self._leaving_the_source_as_it_was():
            probes = prober.probes(must_vary=named)
            keep_varying_axes(model, probes[0].sizes)
            thresholds = Thresholds(model)
            self.probes = probes + list(islice(_around_thresholds(prober, probes, thresholds), _MOST_THRESHOLD_PROBES))
            judge = self._judge(model)
            hold_to_probes(judge, self.probes)

            values = {value.name: value for value in model.graph.inputs}
            trials = Trials(prober, self.probes, thresholds, {tensor: values[tensor.name] for tensor in self._data})
            for trial in chain(self._example(prober, thresholds), trials.single_calls()):
                self._hold(judge, trial, self._as_stream)
            if recipe.state:
                states = tensors(model.graph.inputs, but=[tensor.name for tensor in self._data])
                has_fixed_states = all(isinstance(dim, int) for state in states for dim in state.shape)
                for trial in trials.streams(thresholds.longest_count(self.source.kept), has_fixed_states):
                    self._hold(judge, trial, self._as_stream)
        declare_observed(model, self.probes)
        return self.probes

    def on_samples(self, model: ir.Model, samples: Samples, recipe: Recipe) -> int:
        """`model` is the graph once `recipe` has looped or streamed it. Returns how many samples the source took."""
        judge, taken = self._judge(model), 0
        replay = _looped if recipe.loop else _streamed if recipe.stream else self._as_stream
        with self._leaving_the_source_as_it_was():
            for sample in progress.track(samples, "Checking on the samples"):
                if calls := self._calls_of(sample.arrays, recipe, judge.reference):
                    taken += self._hold(judge, Trial(f" on {sample.place}", calls), replay)
        return taken

    def _example(self, prober: Prober, thresholds: Thresholds) -> Iterator[Trial]:
        """As it was given, if it is one whole call within the limits."""
        bounds = {size: (1, limit) for size, limit in prober.limits.items()}
        one_call = Interface(self._data, (), (), bounds, None)
        with suppress(DeploykitError):
            call = one_call.checked(
                {name: x for name, x in prober.example.items() if name not in self.source.recipe.state}
            )
            if thresholds.is_affordable(sizes := one_call.sizes(call)) and prober.long_enough(sizes):
                yield Trial(" on the example", [call])

    def _judge(self, model: ir.Model) -> Judge:
        tolerance = tolerance_of(model, self.source.quantized)
        return Judge(model, self._original, tolerance, self.probes[0].results, self.notes, self._advice)

    def _advice(self, trial: Trial, replay: Replay) -> str:
        source, results = self.source, self._original.results
        if not source.captured or replay in (_looped, _streamed):
            return ADVICE
        declare_state(model := source.captured.model.clone(), source.recipe, source.weight)
        with suppress(CheckFailed):
            judge = Judge(model, self._original, tolerance_of(model, source.quantized), self.probes[0].results)
            judge.hold(trial, results(trial.calls), replay)
            return ADVICE
        usual = self.probes[0].feeds
        passing = trial.calls[:-1] or ([] if trial.calls[0] is usual else [usual])
        return source.captured.suspect(lambda: passing and results(passing), lambda: results(trial.calls))

    def _hold(self, judge: Judge, trial: Trial, replay: Replay) -> bool:
        """As far as the source goes: where it raises, the graph may fail too."""
        expected = self._original.results(trial.calls)
        if trial.extreme:
            expected = expected[: next((n for n, call in enumerate(expected) if self._overflowed(call)), None)]
        if expected:
            judge.hold(trial, expected, replay)
        return bool(expected)

    def _overflowed(self, results: Arrays) -> bool:
        """What comes of a NaN or an infinity differs between runtimes. A model's own masks are there in any call."""
        usual = self.probes[0].results
        return any(not np.isfinite(x).all() and np.isfinite(usual[name]).all() for name, x in results.items())

    def _first_call(self, feeds: Arrays) -> Arrays:
        results = self._original.start()(feeds)
        check_state(self._original.state, feeds, results)
        return results

    def _as_stream(self, reference: Reference, calls: Stream) -> list[Arrays]:
        return reference.run_stream([self._original.first_state(calls[0]) | calls[0], *calls[1:]])

    def _calls_of(self, arrays: Arrays, recipe: Recipe, reference: Reference) -> Stream:
        """The source's calls for one sample of the whole model."""
        decode = recipe.decode
        if decode and decode.kind == "sample":
            tokens = [decode.start] * (decode.start is not None) + list(arrays["prompt"][0])
            return self._steps(arrays, decode.token, np.array(tokens), decode.state, reference)
        if decode and decode.kind == "forecast" and decode.state:
            frames = np.moveaxis(arrays[decode.history], decode.time_axis, 0)
            return self._steps(arrays, decode.history, frames, decode.state, reference)
        own = {tensor.name: arrays[tensor.name] for tensor in self._data}
        stacks_calls = recipe.loop or (self.source.recipe.state and not recipe.stream)
        return _unstacked(own) if stacks_calls else [own]

    def _steps(
        self, arrays: Arrays, name: str, frames: np.ndarray, state: Mapping[str, str], reference: Reference
    ) -> Stream:
        """The calls that a decoding loop makes of the first row of a prompt or a history, with the graph's states."""
        zeros = {x.name: np.zeros([dim if isinstance(dim, int) else 1 for dim in x.shape], x.dtype) for x in self._data}
        call, calls = {own: np.resize(arrays.get(own, blank), blank.shape) for own, blank in zeros.items()}, []
        for frame in frames:
            calls.append(call | {name: np.resize(frame, zeros[name].shape).astype(zeros[name].dtype)})
            results = reference.run(calls[-1])
            call |= {own: results[output] for own, output in state.items() if own in zeros}
        return calls

    @contextmanager
    def _leaving_the_source_as_it_was(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._original.start()


def _original(model: ir.Model, source: Source) -> Original:
    state = {name: output for name, output in source.recipe.state.items() if name not in source.kept}
    inputs = tensors(model.graph.inputs)
    firsts = {value.name: first_state(value) for value in model.graph.inputs if value.name in state}

    def first_values(call: Arrays) -> Arrays:
        """A state that shares a dynamic dimension, such as the batch, has as many rows as the call."""
        sizes = {dim: n for x in inputs if x.name in call for dim, n in zip(x.shape, call[x.name].shape, strict=True)}
        return {x.name: _at_sizes(firsts[x.name], x, sizes) for x in inputs if x.name in firsts}

    return Original(source.streams or (lambda: source.run), source.precise, state, first_values, source.steps)


def _at_sizes(first: np.ndarray, tensor: Tensor, sizes: dict[int | str, int]) -> np.ndarray:
    shape = [dim if isinstance(dim, int) else sizes.get(dim, 1) for dim in tensor.shape]
    return np.broadcast_to(first, shape).copy()


def _around_thresholds(prober: Prober, probes: list[Probe], thresholds: Thresholds) -> Iterator[Probe]:
    """A size changes alone or, where the source refuses that, with those that were equal to it."""
    usual, tried = probes[0].sizes, [probe.sizes for probe in probes]
    for name, value in thresholds.sizes_around(usual, prober.limits):
        equal = [other for other in usual if usual[other] == usual[name] and value <= prober.limits.get(other, value)]
        for group in dict.fromkeys([(name,), tuple(equal)]):
            if (sizes := usual | dict.fromkeys(group, value)) in tried:
                break
            if prober.long_enough(sizes) and thresholds.is_affordable(sizes):
                with suppress(CannotRun):
                    yield prober.at(sizes)
                    break


def _unstacked(arrays: Arrays) -> list[Arrays]:
    return [{name: x[call, ...] for name, x in arrays.items()} for call in range(len(next(iter(arrays.values()))))]


def _streamed(reference: Reference, calls: Stream) -> list[Arrays]:
    return [reference.run_sample(calls[0])]


def _looped(reference: Reference, calls: Stream) -> list[Arrays]:
    return _unstacked(reference.run_sample({name: np.stack([call[name] for call in calls]) for name in calls[0]}))
