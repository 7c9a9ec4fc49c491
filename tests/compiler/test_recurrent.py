"""Random recurrent layers against a float64 reference, on every instruction set."""

import itertools

import numpy as np
import onnx
import pytest

from deploykit.machines import ISAS
from tests.compiler.recurrent_reference import ACTIVATIONS, DEFAULTS, reference
from tests.compiler.running import INSTRUCTION_SETS, SLOW_INSTRUCTION_SETS, artifact, run, side_by_side

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
INPUTS = ["X", "W", "R", "B", "lengths", "h0", "c0", "P"]


class Layer:
    def __init__(self, random, op, size, batch):
        self.random, self.op, self.size, self.depth = random, op, size, int(random.choice([1, 3, 17, 130]))
        self.attributes = self._attributes()
        self.directions = 2 if self.attributes["direction"] == "bidirectional" else 1
        self.batch = batch or random.choice(["B", 1, 3, 7]).item()
        rows, count = GATES[op] * size, self.directions
        shapes = {
            "W": (count, rows, self.depth),
            "R": (count, rows, size),
            "B": (count, 2 * rows),
            "P": (count, 3 * size),
        }
        optional = INPUTS[3:] if op == "LSTM" else INPUTS[3:6]
        self.given = ["X", "W", "R", *(name for name in optional if self._maybe())]
        self.weights = {n: self._uniform(s) / s[-1] ** 0.5 for n, s in shapes.items() if n in self.given}
        names = ["y", "h", "c"][: 3 if op == "LSTM" else 2]
        self.outputs = [name if self._maybe(0.7) or name == names[-1] else "" for name in names]

    def _maybe(self, share=0.5):
        return self.random.random() < share

    def _uniform(self, shape):
        return np.float32(self.random.uniform(-1, 1, shape))

    def _attributes(self):
        direction = self.random.choice(["forward", "reverse", "bidirectional"]).item()
        attributes = {"hidden_size": self.size, "direction": direction, "layout": int(self._maybe(0.3))}
        attributes |= {"clip": 0.75} if self._maybe(0.3) else {}
        attributes |= {"linear_before_reset": int(self._maybe())} if self.op == "GRU" else {}
        attributes |= {"input_forget": int(self._maybe(0.3))} if self.op == "LSTM" else {}
        if self._maybe(0.4):
            names = self.random.choice(list(ACTIVATIONS), len(DEFAULTS[self.op]) * (1 + (direction == "bidirectional")))
            attributes |= {"activations": names.tolist(), "clip": 0.5}  # so that the state stays bounded
            for key, least in (("activation_alpha", 1), ("activation_beta", 2)):
                if count := sum(ACTIVATIONS[name][1] >= least for name in names):
                    attributes[key] = self.random.uniform(0.1, 0.4, count).tolist()
        return attributes

    def shapes(self, steps, batch):
        batch = batch if self.batch == "B" else int(self.batch)
        order = slice(None, None, -1 if self.attributes["layout"] else 1)
        state = [*[self.directions, batch][order], self.size]
        shapes = {"X": [*[steps, batch][order], self.depth], "lengths": [batch], "h0": state, "c0": state}
        return {name: shape for name, shape in shapes.items() if name in self.given}

    def model(self):
        inputs = [name if name in self.given else "" for name in INPUTS[: 8 if self.op == "LSTM" else 6]]
        graph = onnx.helper.make_graph(
            [onnx.helper.make_node(self.op, inputs, self.outputs, **self.attributes)],
            "layer",
            [
                onnx.helper.make_tensor_value_info(n, 6 if n == "lengths" else 1, s)
                for n, s in self.shapes("T", "B").items()
            ],
            [onnx.helper.make_tensor_value_info(name, 1, None) for name in self.outputs if name],
            [onnx.numpy_helper.from_array(values, name) for name, values in self.weights.items()],
        )
        return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 18)])

    def feeds(self, steps, batch):
        return {
            name: self.random.integers(0, steps + 1, shape, np.int32) if name == "lengths" else self._uniform(shape)
            for name, shape in self.shapes(steps, batch).items()
        }


def check_layers(target, seed, threads=1, sizes=(1, 3, 17, 130), ops=tuple(GATES), batch=None):
    random = np.random.default_rng(seed)
    layers = [Layer(random, op, size, batch) for op, size in itertools.product(ops, sizes)]
    folder = artifact(side_by_side([layer.model() for layer in layers]), target, threads)
    calls = [[layer.feeds(*sizes) for layer in layers] for sizes in [(1, 1), (2, 51), (7, 2), (53, 1)]]
    merged = [{f"{i}_{name}": x for i, feeds in enumerate(call) for name, x in feeds.items()} for call in calls]
    for call, results in zip(calls, run(folder, merged), strict=True):
        for i, (layer, feeds) in enumerate(zip(layers, call, strict=True)):
            expected = reference(layer.op, layer.attributes, **feeds, **layer.weights)
            for name, want in zip(layer.outputs, expected, strict=False):
                if name:
                    about = f"{layer.op} {layer.attributes} {layer.given}"
                    np.testing.assert_allclose(results[f"{i}_{name}"], want, rtol=1e-4, atol=2e-5, err_msg=about)


@pytest.mark.parametrize("isa", SLOW_INSTRUCTION_SETS)
def test_random_layers_match_float64(isa):
    sizes = (1, 3, 9) if ISAS[isa].fixed_point else (1, 3, 17, 130)  # software floats are slow
    check_layers(INSTRUCTION_SETS[isa], seed=list(INSTRUCTION_SETS).index(isa), sizes=sizes)


@pytest.mark.slow
def test_random_layers_match_float64_with_threads():
    check_layers("host", seed=9, threads=2, sizes=(70, 520))
