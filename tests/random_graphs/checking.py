"""Take random networks through export, quantize and compile, and compare the artifact with ONNX Runtime.

Linking costs more than a small network's kernels do, so several networks share one artifact.
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

import deploykit
from deploykit.errors import DeploykitError
from deploykit.metadata import Metadata
from tests.compiler.running import artifact, run_streams, side_by_side
from tests.random_graphs.generator import Network

MODES = ("fp32", "int8", "streamed")
# The largest error, as a share of the largest value. ONNX Runtime has the same weights, and rounds no activations.
TOLERANCES = {"fp32": 2e-4, "int8x15": 2e-3, "int8": 0.15}
CALLS = 8  # in a stream


class Case:
    """One seed's network, as `compile` would get it, with its calls and the results that they must give."""

    def __init__(self, seed):
        self.seed, self.mode = seed, MODES[seed % len(MODES)]
        self.network = network = Network(seed, causal=self.mode == "streamed")
        self.streamed = self.mode == "streamed"
        rounded = self.mode == "int8" or (self.streamed and network.maybe(0.3))
        self.precision = network.pick("int8", "int8x15") if rounded else "fp32"
        self.inputs = network.inputs(least=CALLS if self.streamed else 1)

    def __str__(self):
        return f"seed {self.seed} ({self.mode}, {self.precision}): {self.network}"

    def prepare(self):
        with tempfile.TemporaryDirectory() as folder:
            ir.save(self.network.model, source := Path(folder, "source.onnx"))
            stream = {"stream": self.network.time} if self.streamed else {}
            path = deploykit.export(source, Path(folder, "exported.onnx"), **stream).path
            if self.precision != "fp32":
                path = deploykit.quantize(path, Path(folder, "quantized.onnx")).path
            self.model, self.metadata = onnx.load(path), Metadata.of(ir.load(path))
            reference = _session(path if self.precision != "fp32" else source)
        # With no samples, `quantize` gives every matrix wide activations.
        precisions = self.metadata.precisions
        precisions.update({name: self.precision for name in precisions if precisions[name] == "int8x15"})
        self.outputs = [value.name for value in self.network.model.graph.outputs]
        self.expected = [reference.run(self.outputs, self._first_state() | {"x": x}) for x in self.inputs]

    def _first_state(self):
        """The streamed, quantized file is its own reference, with the whole sequence as one chunk."""
        if self.precision == "fp32":
            return {}
        stored = {tensor.name for tensor in self.model.graph.initializer}
        states = [value for value in ir.from_proto(self.model).graph.inputs if value.name in self.metadata.state]
        return {x.name: np.zeros(x.shape.numpy(), x.dtype.numpy()) for x in states if x.name not in stored}

    def streams(self):
        """For each input, its calls."""
        if not self.streamed:
            return [[x] for x in self.inputs]
        random = np.random.default_rng(self.seed)
        return [np.split(x, np.sort(random.permutation(x.shape[1] - 1)[: CALLS - 1] + 1), axis=1) for x in self.inputs]

    def problem(self, results):
        """`results` has each input's calls' outputs."""
        for x, expected, calls in zip(self.inputs, self.expected, results, strict=True):
            for name, want in zip(self.outputs, expected, strict=True):
                got = np.concatenate([call[name] for call in calls], 1) if want.ndim == 3 else calls[-1][name]
                if got.shape != want.shape:
                    return f"for {x.shape}, {name} has the shape {got.shape}, not {want.shape}"
                error = np.abs(got - want).max() / max(np.abs(want).max(), 0.25)
                if not error <= TOLERANCES[self.precision]:
                    return f"for {x.shape}, {name} is off by {error:.2g} of its peak"
        return None


def _session(path):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options)


def _run_together(cases, target, threads):
    """For each case, for each input, each call's outputs."""
    state, precisions, empty = {}, {}, []
    for i, case in enumerate(cases):
        state |= {f"{i}_{name}": f"{i}_{output}" for name, output in case.metadata.state.items()}
        precisions |= {f"{i}_{name}": precision for name, precision in case.metadata.precisions.items()}
        empty += case.metadata.may_be_empty
    model = side_by_side([case.model for case in cases])
    folder = artifact(model, target, threads, state=state, precisions=precisions, may_be_empty=empty)
    samples = [
        [{f"{i}_x": x for i, x in enumerate(call)} for call in zip(*streams, strict=True)]
        for streams in zip(*(case.streams() for case in cases), strict=True)
    ]
    results = run_streams(folder, samples)
    shutil.rmtree(folder)
    return [
        [[{name: call[f"{i}_{name}"] for name in case.outputs} for call in calls] for calls in results]
        for i, case in enumerate(cases)
    ]


def _problems(cases, target, threads):
    try:
        results = _run_together(cases, target, threads)
    except DeploykitError as error:
        if len(cases) == 1:
            return [f"{cases[0]}: {error}"]
        halves = cases[: len(cases) // 2], cases[len(cases) // 2 :]
        found = [problem for half in halves for problem in _problems(half, target, threads)]
        return found or [f"seeds {[case.seed for case in cases]} fail only together: {error}"]
    return [f"{case}: {problem}" for case, own in zip(cases, results, strict=True) if (problem := case.problem(own))]


def check(seeds, target="host", threads=1):
    """What went wrong, a line for each network. Every one is of a kind that deploykit takes, so a refusal counts."""
    problems, ready = [], {False: [], True: []}
    for case in map(Case, seeds):
        try:
            case.prepare()
            ready[case.streamed].append(case)
        except DeploykitError as error:
            problems.append(f"{case}: {error}")
    return problems + [problem for cases in ready.values() if cases for problem in _problems(cases, target, threads)]
