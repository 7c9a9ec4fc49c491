"""A random network of the kind that people train, from a seed. Layers pass on sequences of `[batch, time, width]`."""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from deploykit.graph.build import Builder, new_model
from tests.random_graphs.cells import CELLS

# On both sides of the widths of vectors, panels and blocks, and of the lengths of tiles.
WIDTHS = [1, 2, 3, 4, 5, 7, 8, 9, 12, 15, 16, 17, 24, 31, 32, 33, 40, 48, 63, 64, 65, 96, 127, 128, 130, 191]
LENGTHS = [47, 48, 49, 96, 97, 191, 192, 193, 385]
END = 2**63 - 1


@dataclass(frozen=True)
class Frames:
    value: ir.Value
    width: int


class Network:
    """With `streamed`, it looks ahead by a bounded number of frames at most."""

    def __init__(self, seed, streamed=False):
        self.random, self.streamed, self.layers = np.random.default_rng(seed), streamed, []
        self.time, self.batch = f"T{seed}", self.pick(1, 1, 1, 2, 3, *([] if streamed else [f"batch{seed}"] * 2))
        self.least, self.stride = 1, 1  # the input frames behind the first frame, and behind each further one
        self.model = new_model("random", 18)
        self.b = b = Builder(self.model.graph)
        self.width = self.pick(*WIDTHS[:17])
        x = Frames(b.input("x", np.float32, [self.batch, self.time, self.width]), self.width)
        before, after = (self.random.integers(0, most) for most in (3, 2))
        for kinds in [self.any_layers] * before + [[self.recurrent] * 2 + [self.loop]] + [self.any_layers] * after:
            x = self.apply(kinds, x)
        outputs = [self.head(x), *([x.value] if self.maybe(0.2) else [])]
        b.finish(*map(b.Identity, outputs))
        for number, value in enumerate(self.model.graph.outputs):
            value.name, value.dtype = f"y{number}", ir.DataType.FLOAT

    def __str__(self):
        return f"[{self.batch}, T, {self.width}] " + ", ".join(self.layers)

    def inputs(self, least=1):
        """The shortest, a short one, and one near the end of a tile."""
        least = max(least, self.least)
        lengths = (least, least + self.random.integers(1, 20), max(self.pick(*LENGTHS), least))
        batches = (self.pick(1, 2, 5, 9) if isinstance(self.batch, str) else self.batch for _ in lengths)
        return [
            np.float32(self.random.normal(size=(*sizes, self.width))) for sizes in zip(batches, lengths, strict=True)
        ]

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def maybe(self, share=0.5):
        return self.random.random() < share

    def weights(self, *shape, depth=None):
        return np.float32(self.random.normal(0, (depth or shape[-1]) ** -0.5, shape))

    def consume(self, window, stride=1):
        self.least, self.stride = self.least + (window - 1) * self.stride, self.stride * stride

    def apply(self, kinds, x):
        layer = self.pick(*kinds)
        self.layers.append(layer.__name__)
        return layer(x)

    @property
    def steady_layers(self):
        """Those that give a frame for each frame."""
        kinds = [self.recurrent, self.dense, self.norm, self.across_features, self.feature_slice, self.running_mean]
        return [*kinds, self.positions, self.in_chunks] + ([] if self.streamed else [self.attention])

    @property
    def any_layers(self):
        kinds = [self.conv, self.conv, self.conv2d, self.pool, self.time_slice, self.pad, self.skip, self.skip]
        return [*kinds, *self.steady_layers, self.upsample, self.stacked_frames, self.down_and_up, self.loop]

    def activation(self, value):
        op = self.pick("Relu", "Tanh", "Sigmoid", "LeakyRelu", "Elu", "HardSwish", "Softplus", "Identity")
        return self.b.op(op, value)

    def size(self, value, axis):
        return self.b.Shape(value, start=axis, end=axis + 1)

    def swapped(self, value):
        return self.b.Transpose(value, perm=[0, 2, 1])

    def dense(self, x, units=None):
        units = units or self.pick(*WIDTHS)
        y = self.b.MatMul(x.value, self.weights(x.width, units, depth=x.width))
        return Frames(self.activation(self.b.Add(y, self.weights(units)) if self.maybe(0.8) else y), units)

    def recurrent(self, x, any_direction=False, widths=WIDTHS):
        b, (op, gates), units = self.b, self.pick(("LSTM", 4), ("GRU", 3), ("RNN", 1)), self.pick(*widths)
        others = ["reverse", "bidirectional"] if any_direction or not self.streamed else []
        direction = self.pick("forward", "forward", *others)
        count, lengths, first = 1 + (direction == "bidirectional"), None, None
        if not self.streamed and self.maybe(0.2):  # each row is a frame shorter than the last, down to none
            rows = b.Range(0, b.Squeeze(self.size(x.value, 0)), 1)
            lengths = b.Cast(b.Max(b.Sub(self.size(x.value, 1), rows), 0), to=ir.DataType.INT32)
        if not any_direction and self.maybe(0.3):
            first = b.Expand(self.weights(count, 1, units), b.Concat([count], self.size(x.value, 0), [units], axis=0))
        y = b.op(
            op,
            b.Transpose(x.value, perm=[1, 0, 2]),
            self.weights(count, gates * units, x.width),
            self.weights(count, gates * units, units) / 2,
            self.weights(count, 2 * gates * units) if self.maybe(0.8) else None,
            lengths,
            first,
            hidden_size=units,
            direction=direction,
            linear_before_reset=int(self.maybe(0.7)) if op == "GRU" else None,
        )
        self.layers[-1] += f" {direction} {op} {units}"
        return Frames(b.Reshape(b.Transpose(y, perm=[2, 0, 1, 3]), [0, 0, count * units]), count * units)

    def loop(self, x):
        """A cell of plain operators, under a Scan, or under a Loop that counts through the frames."""
        b, body, cell = self.b, self.b.subgraph("cell"), self.pick(*CELLS)(self.random, x.width, self.pick(*WIDTHS))
        self.layers[-1] += f" {type(cell).__name__} {cell.units}"
        firsts = [b.Expand(self.weights(n), b.Concat(self.size(x.value, 0), [n], axis=0)) for n in cell.widths]
        counts = self.maybe(0.3)
        if counts:
            index, going = body.input("index", np.int64, []), body.input("going", bool, [])
        states = [body.input("state", np.float32, [None, n]) for n in cell.widths]
        frame = body.Gather(x.value, index, axis=1) if counts else body.input("frame", np.float32, [None, x.width])
        y, nexts = cell.step(body, frame, *states)
        graph = body.finish(*([going] if counts else []), *nexts, y)
        for value in graph.outputs[counts:]:
            value.dtype = ir.DataType.FLOAT
        if counts:
            *_, y = b.Loop(b.Squeeze(self.size(x.value, 1)), True, *firsts, body=graph, outputs=len(firsts) + 1)
            return Frames(b.Transpose(y, perm=[1, 0, 2]), cell.output)
        backwards = [int(not self.streamed and self.maybe(0.3))]
        ways = {"scan_input_directions": backwards, "scan_output_directions": backwards}
        axes = {"scan_input_axes": [1], "scan_output_axes": [1]}
        *_, y = b.Scan(*firsts, x.value, body=graph, num_scan_inputs=1, outputs=len(firsts) + 1, **ways, **axes)
        return Frames(y, cell.output)

    def window(self):
        """A kernel's size, stride and dilation along time, and its pads."""
        kernel, stride, dilation = self.pick(1, 2, 3, 3, 5), self.pick(1, 1, 2, 3), self.pick(1, 1, 2)
        reach = (kernel - 1) * dilation
        pads = self.pick((0, 0), (reach, 0), (reach // 2, reach - reach // 2))
        self.consume(reach + 1 - sum(pads), stride)
        return kernel, stride, dilation, pads

    def conv(self, x):
        kernel, stride, dilation, pads = self.window()
        groups = self.pick(1, 1, x.width, *(n for n in (2, 3, 4) if x.width % n == 0))
        units = groups * (self.pick(1, 1, 2) if groups == x.width > 1 else self.pick(*WIDTHS[:17]))
        weights = self.weights(units, x.width // groups, kernel, depth=x.width // groups * kernel)
        options = {"strides": [stride], "dilations": [dilation], "pads": pads, "group": groups}
        y = self.b.Conv(self.swapped(x.value), weights, self.weights(units) if self.maybe() else None, **options)
        if self.maybe(0.3):
            y = self.b.BatchNormalization(y, *(1 + self.weights(units) ** 2 for _ in range(4)))
        return Frames(self.swapped(self.activation(y)), units)

    def conv2d(self, x):
        """Over time and features, as on a spectrogram, with its channels then flattened into the features."""
        b, y, channels, width = self.b, self.b.Unsqueeze(x.value, [1]), 1, x.width
        for _ in range(self.pick(1, 2)):
            (kernel, stride, dilation, pads), step = self.window(), 1 + (width > 8)
            groups = self.pick(1, channels)
            units = channels if groups > 1 else self.pick(2, 3, 8, 9)
            weights = self.weights(units, channels // groups, kernel, 3, depth=channels // groups * kernel * 3)
            options = {"strides": [stride, step], "dilations": [dilation, 1], "pads": [pads[0], 1, pads[1], 1]}
            y = self.activation(b.Conv(y, weights, self.weights(units), group=groups, **options))
            channels, width = units, (width - 1) // step + 1
        return Frames(b.Reshape(b.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, channels * width]), channels * width)

    def pool(self, x):
        kernel, stride = self.pick(2, 3, 4), self.pick(1, 2, 3)
        self.consume(kernel, stride)
        options = {"pads": [self.pick(0, 1)] * 2, "ceil_mode": int(stride < 3 and self.maybe())}
        op = self.pick("MaxPool", "AveragePool")
        y = self.b.op(op, self.swapped(x.value), kernel_shape=[kernel], strides=[stride], **options)
        return replace(x, value=self.swapped(y))

    def time_slice(self, x):
        b, kind = self.b, self.pick("difference", "every", *([] if self.streamed else ["reversed", "repeated end"]))
        self.layers[-1] += f" {kind}"
        if kind == "difference":
            self.consume(2)
            return replace(x, value=b.Sub(b.Slice(x.value, [1], [END], [1]), b.Slice(x.value, [0], [-1], [1])))
        if kind == "reversed":
            return replace(x, value=b.Slice(x.value, [-1], [-END], [1], [-1]))
        if kind == "repeated end":
            return replace(x, value=b.Concat(x.value, b.Slice(x.value, [-7], [END], [1]), axis=1))
        start, step = self.pick(0, 1, 4), self.pick(2, 3)
        self.consume(start + 1, step)
        return replace(x, value=b.Slice(x.value, [start], [END], [1], [step]))

    def feature_slice(self, x):
        start, step = self.random.integers(0, (x.width + 1) // 2), self.pick(1, 2)
        return Frames(self.b.Slice(x.value, [start], [END], [2], [step]), len(range(start, x.width, step)))

    def pad(self, x):
        mode = self.pick("constant", "edge", "reflect", "delay")
        front, back, side = self.pick(0, 1, 3), self.pick(0, 2), self.pick(0, 1) * (x.width > 1)
        self.layers[-1] += f" {mode}"
        if mode == "delay":
            y = self.b.Pad(x.value, [0, front, side, 0, 0, 0])
            return Frames(self.b.Slice(y, [0], [-front or END], [1]), x.width + side)
        self.consume(4 if mode == "reflect" else 1)
        return Frames(self.b.Pad(x.value, [0, front, side, 0, back, 0], mode=mode), x.width + side)

    def norm(self, x):
        b, kind = self.b, self.pick("layer", "rms", "softmax", *([] if self.streamed else ["instance"]))
        self.layers[-1] += f" {kind}"
        scale, bias = 1 + self.weights(x.width) / 4, self.weights(x.width)
        # A large epsilon, since a norm of nearly equal values would magnify each rounding without bound.
        if kind == "layer":
            return replace(x, value=b.LayerNormalization(x.value, scale, bias, epsilon=0.1))
        if kind == "rms":
            return replace(x, value=b.Div(x.value, b.Sqrt(b.Add(b.ReduceMean(b.Pow(x.value, 2.0), [-1]), 0.1))))
        if kind == "softmax":
            return replace(x, value=b.Mul(b.Softmax(x.value), float(x.width) ** 0.5))
        return replace(x, value=self.swapped(b.InstanceNormalization(self.swapped(x.value), scale, bias, epsilon=0.1)))

    def skip(self, x):
        y, op = self.apply(self.steady_layers, x), self.pick("Add", "Mul", "Concat")
        if op == "Concat":
            return Frames(self.b.Concat(x.value, y.value, axis=2), x.width + y.width)
        y = y if y.width == x.width else self.dense(y, x.width)
        return replace(x, value=self.b.op(op, x.value, y.value))

    def unfolded(self, y, like, width):
        return self.b.Reshape(y, self.b.Concat(self.b.Shape(like, end=2), [width], axis=0))

    def across_features(self, x):
        """Each frame joins the batch, and a layer runs along its bands."""
        bands = max(n for n in range(1, 9) if x.width % n == 0)
        rows = Frames(self.b.Reshape(x.value, [-1, bands, x.width // bands]), x.width // bands)
        y = self.recurrent(rows, any_direction=True, widths=WIDTHS[:9])
        return Frames(self.unfolded(y.value, x.value, bands * y.width), bands * y.width)

    def padded_to_multiple(self, x, size):
        missing = self.b.Mod(self.b.Neg(self.size(x.value, 1)), size)
        return self.b.Pad(x.value, self.b.Concat([0] * 4, missing, [0], axis=0))

    def in_chunks(self, x):
        """Chunks of time join the batch, as in a dual-path network."""
        b, size = self.b, self.pick(3, 8, 50)
        chunks = b.Reshape(self.padded_to_multiple(x, size), [-1, size, x.width])
        y = self.recurrent(replace(x, value=chunks), widths=WIDTHS[:15])
        joined = b.Reshape(y.value, b.Concat(self.size(x.value, 0), [-1, y.width], axis=0))
        return replace(y, value=b.Slice(joined, [0], self.size(x.value, 1), [1]))

    def stacked_frames(self, x):
        count = self.pick(2, 3)
        self.consume(1, count)
        return Frames(self.b.Reshape(self.padded_to_multiple(x, count), [0, -1, count * x.width]), count * x.width)

    def upsample(self, x):
        b, factor = self.b, self.pick(2, 3)
        if self.maybe():
            scales = np.float32([1, 1, factor if self.streamed else self.pick(factor, 1.5, 1.1)])
            mode = self.pick("nearest", "linear")
            return replace(x, value=self.swapped(b.Resize(self.swapped(x.value), None, scales, mode=mode)))
        units, crop = self.pick(*WIDTHS[:15]), self.pick(0, 1)
        weights = self.weights(x.width, units, self.pick(3, 4, 5), depth=x.width)
        y = b.ConvTranspose(self.swapped(x.value), weights, self.weights(units), strides=[factor], pads=[crop, crop])
        return Frames(self.swapped(y), units)

    def down_and_up(self, x):
        """A U-Net's level. The skip connection goes round a branch of another rate and delay."""
        b, stride, units = self.b, self.pick(2, 4), self.pick(*WIDTHS[:12])
        down, up = (self.weights(units, x.width, 2 * stride, depth=2 * stride * x.width) for _ in range(2))
        y = b.Conv(self.swapped(x.value), down, strides=[stride], pads=[stride, stride])
        y = self.swapped(b.ConvTranspose(b.Tanh(y), up, strides=[stride], pads=[self.pick(0, stride), 0]))
        return replace(x, value=b.Add(x.value, b.Slice(y, [0], self.size(x.value, 1), [1])))

    def positions(self, x):
        b = self.b
        places = b.Cast(b.Range(0, b.Squeeze(self.size(x.value, 1)), 1), to=ir.DataType.FLOAT)
        return replace(x, value=b.Add(x.value, b.Sin(b.Mul(b.Unsqueeze(places, [1]), self.weights(x.width) / 8))))

    def attention(self, x):
        b, keys = self.b, self.b.Tanh(self.dense(x, self.pick(*WIDTHS[:12])).value)
        scores = b.MatMul(keys, self.swapped(keys)) if self.maybe() else b.Einsum(keys, keys, equation="btc,bsc->bts")
        return replace(x, value=b.MatMul(b.Softmax(b.Mul(scores, 0.25)), x.value))

    def running_mean(self, x):
        b = self.b
        counts = b.Cast(b.Range(1, b.Add(b.Squeeze(self.size(x.value, 1)), 1), 1), to=ir.DataType.FLOAT)
        return replace(x, value=b.Div(b.CumSum(x.value, 1), b.Unsqueeze(counts, [1])))

    def head(self, x):
        b, kind = self.b, self.pick("frames", "frames", "scores", "last", "ReduceMean", "ReduceMax")
        self.layers.append(kind)
        if kind == "frames":
            return x.value
        if kind == "scores":
            return b.LogSoftmax(self.dense(x).value)
        return b.Gather(x.value, -1, axis=1) if kind == "last" else b.op(kind, x.value, [1], keepdims=0)
