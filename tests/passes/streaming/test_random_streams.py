"""Whatever the chunks, a random graph's joined outputs are the whole sequence's. For more graphs, from the top folder:

python -m tests.passes.streaming.test_random_streams 1000
"""

import sys

import numpy as np
import pytest

from deploykit.graph.build import Builder, new_model
from deploykit.graph.facts import Facts
from deploykit.graph.metadata import Metadata
from deploykit.graph.reference import Reference
from deploykit.passes.streaming import make_streaming

END = 2**62


class Layers:
    """Each takes and gives [2, 3, time]. A causal graph has no padding at the end."""

    def __init__(self, b, seed):
        self.b, self.random, self.causal = b, np.random.default_rng(seed), seed % 3 == 0

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def weights(self, *shape):
        return np.float32(self.random.normal(0, 0.4, shape))

    def pads(self, most):
        return [self.pick(*range(most + 1)), 0 if self.causal else self.pick(*range(most + 1))]

    def length(self, x):
        return self.b.Shape(x, start=2)

    def conv(self, x):
        options = {"pads": self.pads(3), "strides": [self.pick(1, 1, 2, 3)], "dilations": [self.pick(1, 2)]}
        return self.b.Tanh(self.b.Conv(x, self.weights(3, 3, self.pick(1, 2, 3, 4)), self.weights(3), **options))

    def pool(self, x):
        size = self.pick(2, 3, 4)
        options = {"kernel_shape": [size], "pads": self.pads(size // 2), "strides": [self.pick(1, 2)]}
        options["ceil_mode"] = int(not self.causal and self.pick(0, 1))
        if self.pick(0, 1):
            return self.b.MaxPool(x, **options)
        return self.b.AveragePool(x, count_include_pad=self.pick(0, 1), **options)

    def pad(self, x):
        before, after = self.pads(3)
        return self.b.Pad(x, [0, 0, before, 0, 0, after], 0.5, mode=self.pick("constant", "edge", "reflect"))

    def crop(self, x):
        return self.b.Slice(x, [self.pick(0, 1, 3)], [self.pick(END, -1, -2)], [2], [self.pick(1, 1, 2)])

    def transposed(self, x):
        size, stride = self.pick(1, 2, 3, 5), self.pick(1, 2, 3)
        pads = [self.pick(0, size // 2), max(size - stride, 0) if self.causal else self.pick(0, size // 2)]
        options = {"strides": [stride], "pads": pads, "output_padding": [self.pick(0, stride - 1) * (not self.causal)]}
        return self.b.ConvTranspose(x, self.weights(3, 3, size), self.weights(3), **options)

    def upsample(self, x):
        mode = "nearest" if self.causal else self.pick("nearest", "linear", "cubic")
        grid = self.pick("half_pixel", "asymmetric")
        scales, b = np.float32([1, 1, 1, self.pick(2, 3)]), self.b
        options = {"mode": mode, "coordinate_transformation_mode": grid, "nearest_mode": "floor"}
        # ONNX Runtime's cubic mode takes only images.
        return b.Squeeze(b.Resize(b.Unsqueeze(x, [2]), None, scales, **options), [2])

    def stack(self, x):
        b, count = self.b, self.pick(2, 3)
        whole = b.Slice(x, [0], b.Mul(b.Div(self.length(x), count), count), [2])
        return b.Squeeze(b.MatMul(b.Reshape(whole, [2, 3, -1, count]), self.weights(count, 1)), [3])

    def unstack(self, x):
        return self.b.Reshape(self.b.Mul(self.b.Unsqueeze(x, [3]), self.weights(2)), [2, 3, -1])

    def gru(self, x):
        b = self.b
        y = b.GRU(b.Transpose(x, perm=[2, 0, 1]), self.weights(1, 9, 3), self.weights(1, 9, 3), hidden_size=3)
        return b.Transpose(b.Squeeze(y, [1]), perm=[1, 2, 0])

    def cell(self, x):
        body = self.b.subgraph("body")
        state, frame = body.input("state", np.float32, [2, 3]), body.input("frame", np.float32, [2, 3])
        state = body.Sin(body.Add(body.Mul(state, 0.5), frame))
        axes = {"scan_input_axes": [2], "scan_output_axes": [2]}
        return self.b.Scan(self.weights(2, 3), x, body=body.finish(state, state), num_scan_inputs=1, outputs=2, **axes)[
            1
        ]

    def running_mean(self, x):
        b = self.b
        counts = b.Range(1, b.Add(b.Squeeze(self.length(x), [0]), 1), 1)
        return b.Div(b.CumSum(x, 2, exclusive=self.pick(0, 1)), b.Cast(counts, to=1))

    def skip(self, x):
        """Round a branch of another delay, which may go down in rate and up again."""
        b, stride = self.b, self.pick(1, 2, 3)
        y = b.Conv(x, self.weights(3, 3, 3), pads=self.pads(2), strides=[stride])
        y = self.pick(self.gru, self.pad, self.skip)(y)
        y = b.ConvTranspose(y, self.weights(3, 3, stride if self.causal else 4), strides=[stride])
        shorter = b.Min(self.length(x), self.length(y))
        return b.Add(*(b.Slice(each, [0], shorter, [2]) for each in (x, y)))

    def any(self, x):
        kinds = "conv conv pool pad crop transposed upsample stack unstack gru cell running_mean skip skip"
        return getattr(self, self.pick(*kinds.split()))(x)


def random_model(seed):
    model = new_model("random")
    b = Builder(model.graph)
    layers, y = Layers(b, seed), b.input("x", np.float32, [2, 3, "T"])
    for _ in range(layers.pick(2, 3, 4, 5)):
        y = layers.any(y)
    for output in b.finish(y, b.ReduceMean(y, axes=[2]), b.Gather(y, -1, axis=2)).outputs:
        output.dtype = model.graph.inputs[0].dtype
    return model


def check(seed, build=Reference):
    model, random = random_model(seed), np.random.default_rng(seed)
    whole, facts = Reference(model), Facts(model)
    least = next(length for length in range(1, 999) if facts.runs_at({"T": length}))
    make_streaming(model, "T")
    stream, delay = build(model), Metadata.of(model).delay
    for length, longest in ((least + 40, 1), (least + 41, 9), (least + 90, 50)):
        x = np.float32(random.normal(size=(2, 3, length)))
        cuts = [cut for cut in np.cumsum(random.integers(1, longest + 1, length)) if cut < length]
        chunks = np.split(x, [*cuts, *[length] * stream.interface.flushes], axis=2)
        results = stream.run_stream([{"x": chunk} for chunk in chunks])
        for got, wanted in zip(stream.interface.join(results).values(), whole.run({"x": x}).values(), strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4, strict=True)
        if longest == 1 and delay < 10:
            # All that a shorter sequence gives has come once the delay has passed.
            name = stream.interface.outputs[0].name
            given = sum(result[name].shape[2] for result in results[:length])
            assert given >= whole.run({"x": x[..., : length - delay]})[name].shape[2]


@pytest.mark.parametrize("seed", range(40))
def test_any_chunks_give_the_whole_sequences_results(seed):
    check(seed)


if __name__ == "__main__":
    for seed in range(int(sys.argv[1])):
        print(seed, end="\r")
        check(seed)
