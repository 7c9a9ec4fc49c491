import numpy as np
import pytest
import torch
from torch import nn

import deploykit
from deploykit.graph.build import Builder, constant_of, replace
from deploykit.graph.edit import attribute, remove
from deploykit.graph.reference import Reference
from deploykit.passes.streaming import tile_time
from tests.passes.graphs import Network, assert_close, eager, noise, operators, traced
from tests.passes.streaming.networks import STEADY, UNSTEADY, lstm

RECURRENT = {"LSTM", "GRU", "RNN"}


def tiles(model):
    return [node for node in model.graph if node.op_type == "TimeTiles"]


def inside(node):
    return [inner.op_type for inner in attribute(node, "body")]


def run_in_tiles(model, cuts, **feeds):
    """ONNX Runtime knows no TimeTiles, so write its body out once for each tile."""
    model = model.clone()
    builder = Builder(model.graph)
    for node in tiles(model):
        b, count = builder.before(node), len(node.inputs) - attribute(node, "num_scan_inputs")
        body, carried, chunks = attribute(node, "body"), node.inputs[:count], []
        for start, end in zip([0, *cuts], [*cuts, 10**6], strict=True):
            axes = attribute(node, "scan_input_axes")
            sliced = [b.Slice(x, [start], [end], [axis]) for x, axis in zip(node.inputs[count:], axes, strict=True)]
            values = dict(zip(body.inputs, [*carried, *sliced], strict=True))
            values |= {value: b.constant(constant_of(value)) for value in body.initializers.values()}
            for inner in body:
                inputs, given = [values.get(x, x) for x in inner.inputs], dict(inner.attributes)
                made = b.op(inner.op_type, *inputs, outputs=len(inner.outputs), **given)
                values |= zip(inner.outputs, made, strict=True)
            carried = [values[value] for value in body.outputs[:count]]
            chunks.append([values[value] for value in body.outputs[count:]])
        axes = attribute(node, "scan_output_axes")
        joined = [b.Concat(*(chunk[index] for chunk in chunks), axis=axis) for index, axis in enumerate(axes)]
        for old, new in zip(node.outputs, [*carried, *joined], strict=True):
            replace(old, new)
        remove(node)
    return list(Reference(model).run(feeds).values())


@pytest.mark.parametrize("name", STEADY)
def test_a_one_way_model_becomes_one_node(name):
    model, x = traced(STEADY[name], x=(noise(2, 9, 3), {0: "B", 1: "T"})), noise(3, 11, 3)
    tile_time(model)
    assert len(tiles(model)) == 1
    assert not {node.op_type for node in model.graph} & {*RECURRENT, "Conv", "MatMul", "MaxPool"}
    assert_close(run_in_tiles(model, [1, 2, 7], x=x), eager(STEADY[name], x))


@pytest.mark.parametrize("name", UNSTEADY)
def test_strides_and_unpadded_convolutions_stay_outside(name):
    model, x = traced(UNSTEADY[name], x=(noise(2, 30, 3), {1: "T"})), noise(2, 41, 3)
    tile_time(model)
    assert_close(run_in_tiles(model, [1, 3], x=x), eager(UNSTEADY[name], x))


def test_padding_that_only_short_sequences_get_is_kept():
    def forward(n, x):
        missing = (10 - x.shape[1] + abs(10 - x.shape[1])) // 2
        return n.rnn(nn.functional.pad(x, (0, 0, 0, missing)))[0]

    network, x = Network(forward, rnn=lstm(num_layers=2)), noise(2, 4, 3)
    model = traced(network, x=(x, {1: "T"}))
    tile_time(model)
    assert_close(run_in_tiles(model, [1, 3], x=x), eager(network, x))


def test_a_mean_of_infinities_stays_infinite_from_tile_to_tile():
    network, x = Network(lambda n, x: n.rnn(x)[0].relu().log().mean(1), rnn=lstm()), noise(2, 11, 3)
    model = traced(network, x=(x, {1: "T"}))
    tile_time(model)
    assert tiles(model) and np.isneginf(eager(network, x)).any()
    assert_close(run_in_tiles(model, [4, 8], x=x), eager(network, x))


@pytest.mark.parametrize(("length", "count"), [(20, 0), (300, 1)])
def test_only_long_fixed_lengths_are_tiled(length, count):
    x = noise(2, length, 3)
    for network in (STEADY["every kind of output"], STEADY["chomp"]):
        model = traced(network, x=x)
        tile_time(model)
        assert len(tiles(model)) == count
        assert_close(run_in_tiles(model, [1, 7], x=x), eager(network, x))


def test_stacks_part_where_something_needs_the_whole_sequence():
    def forward(n, tokens):
        y, state = n.first(n.a(tokens))
        both = n.both(y - y.mean(1, keepdim=True))[0]
        return n.second(torch.cat([n.b(tokens), both, y], 2), state)[0]

    layers = {"first": lstm(num_layers=2), "both": lstm(4, bidirectional=True), "second": lstm(15, num_layers=2)}
    network = Network(forward, a=nn.Embedding(9, 3), b=nn.Embedding(9, 3), **layers)
    tokens = np.random.default_rng(0).integers(0, 9, (2, 11))
    model = traced(network, tokens=(tokens, {1: "T"}))
    tile_time(model)
    assert [(inside(node).count("Gather"), inside(node).count("LSTM")) for node in tiles(model)] == [(1, 2), (1, 2)]
    assert_close(run_in_tiles(model, [1, 5], tokens=tokens), eager(network, tokens))


@pytest.mark.parametrize("layer", [lstm(), lstm(num_layers=2, bidirectional=True)])
def test_nothing_to_gain(layer):
    model = traced(Network(lambda n, x: n.rnn(x)[0], rnn=layer), x=(noise(2, 9, 3), {1: "T"}))
    tile_time(model)
    assert not operators(model)["TimeTiles"]


def test_names_are_kept_and_dequantized_weights_stay_outside():
    model = traced(STEADY["simple RNN"], x=(noise(2, 9, 3), {1: "T"}))
    layers, b = [node for node in model.graph if node.op_type == "RNN"], Builder(model.graph)
    for node in layers:
        levels = np.rint(constant_of(node.inputs[1]) * 50).astype(np.int8)
        node.replace_input_with(1, b.before(node).Mul(b.before(node).DequantizeLinear(levels, 0.01), 2.0))
    names = {node.name: node.inputs[1].name for node in layers}
    tile_time(model)
    (node,) = tiles(model)
    assert {n.name: n.inputs[1].name for n in attribute(node, "body") if n.op_type == "RNN"} == names
    assert not {"DequantizeLinear", "Mul"} & set(inside(node))


@pytest.mark.parametrize(
    "name",
    [*(pytest.param(x, marks=pytest.mark.slow) for x in ("every kind of output", "chomp")), "merged with the batch"],
)
def test_an_artifacts_workspace_does_not_grow_with_the_length(name, tmp_path):
    example, sizes = torch.from_numpy(noise(2, 9, 3)), []
    for limit in (1000, 100_000):
        deploykit.export(
            STEADY[name], tmp_path / "m.onnx", example=example, shape={"x": [2, "T", 3]}, limit={"T": limit}
        )
        sizes.append(deploykit.compile(tmp_path / "m.onnx", tmp_path / "m").workspace_bytes)
    assert sizes[0] == sizes[1]
    for length in (1, 333):
        x = noise(2, length, 3)
        assert_close(deploykit.load(tmp_path / "m").run({"x": x}).values(), eager(STEADY[name], x))


def test_a_streamed_model_is_tiled_whole_and_by_the_size_of_its_frames(tmp_path):
    """The histories that it keeps between calls also pass from tile to tile."""

    def forward(n, x):
        y = n.first(nn.functional.pad(x[:, None], (1, 1, 2, 0))).relu()
        y = n.second(nn.functional.pad(y, (0, 0, 3, 0)))
        return n.rnn(y[:, 0, :, :3])[0]

    network = Network(forward, first=nn.Conv2d(1, 64, 3), second=nn.Conv2d(64, 1, (4, 1)), rnn=lstm())
    x, path = noise(1, 100, 96), tmp_path / "m.onnx"
    deploykit.export(network, path, example=torch.from_numpy(x), shape={"x": [1, "T", 96]}, stream="T")
    frame = 64 * 96 * 4
    assert deploykit.compile(path, tmp_path / "m").workspace_bytes < 48 * frame
    stream = deploykit.load(tmp_path / "m").stream()
    chunks = [next(iter(stream.step({"x": chunk}).values())) for chunk in np.split(x, [1, 18, 20], 1)]
    assert_close([np.concatenate(chunks, 1)], eager(network, x))
