import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import deploykit
from deploykit import DeploykitError
from deploykit.graph.build import Builder, new_model
from deploykit.graph.reference import Reference
from deploykit.metadata import Metadata
from deploykit.passes.streaming import make_streaming
from tests.passes.causal import STEADY, UNSTEADY, conv, lstm, steady
from tests.passes.graphs import Network, assert_close, assert_valid, eager, noise, traced

CAUSAL = STEADY | UNSTEADY
X = noise(2, 41, 3)


def streamed(network, opset=17):
    model = traced(network, opset, x=(noise(2, 30, 3), {1: "T"}))
    make_streaming(model, "T")
    assert_valid(model)
    return model


def stepper(model):
    reference, pairs, state = Reference(model), Metadata.of(model).state, {}

    def step(feeds):
        results = reference.run(feeds | state)
        state.update({name: results.pop(output) for name, output in pairs.items()})
        assert all(state[value.name].shape == tuple(value.shape) for value in model.graph.inputs if value.name in pairs)
        return results

    return step


def chunkings(length):
    random = np.random.default_rng(0)
    return [[], range(1, length), *(np.sort(random.choice(range(1, length), n, replace=False)) for n in (4, 12))]


def in_chunks(step, x, cuts, sequences=1, **others):
    """The first outputs are sequences. The rest are read from the last call."""
    calls = [list(step({"x": chunk} | others).values()) for chunk in np.split(x, cuts, axis=1)]
    return [np.concatenate(parts, axis=1) for parts in list(zip(*calls, strict=True))[:sequences]] + calls[-1][
        sequences:
    ]


@pytest.mark.parametrize("name", CAUSAL)
def test_any_chunking_gives_the_whole_sequences_results(name):
    model = streamed(CAUSAL[name])
    assert Metadata.of(model).stream == "T"
    for cuts in chunkings(41):
        assert_close(in_chunks(stepper(model), X, cuts), eager(CAUSAL[name], X))


def test_each_call_gives_all_that_its_input_so_far_decides():
    network = UNSTEADY["summaries after a stride"]
    step, counts = stepper(streamed(network, opset=18)), []
    for end in range(1, 12):
        frames, *summaries = step({"x": X[:, end - 1 : end]}).values()
        counts.append(frames.shape[1])
        if end >= 3:
            assert_close(summaries, eager(network, X[:, :end])[1:])
    assert counts == [0, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1]


@pytest.mark.parametrize("name", ["every kind of output", "edge pad", "two strides", "summaries after a stride"])
def test_artifact(name, tmp_path):
    deploykit.export(
        CAUSAL[name], tmp_path / "m.onnx", example=torch.from_numpy(X), shape={"x": [2, "T", 3]}, stream="T"
    )
    deploykit.compile(tmp_path / "m.onnx", tmp_path / "m")
    for cuts in chunkings(41):
        assert_close(in_chunks(deploykit.load(tmp_path / "m").stream().step, X, cuts), eager(CAUSAL[name], X))


def test_an_input_without_time_sets_the_first_state_and_joins_each_frame():
    def forward(n, x, speaker):
        return n.rnn(torch.cat([x, speaker[:, None].expand(-1, x.shape[1], -1)], 2), speaker[None].tanh())[0]

    network, speaker = Network(forward, rnn=nn.GRU(7, 4, batch_first=True)), noise(2, 4)
    model = traced(network, x=(X, {1: "T"}), speaker=speaker)
    make_streaming(model, "T")
    assert_close(in_chunks(stepper(model), X, [1, 9], speaker=speaker), eager(network, X, speaker))


def test_a_declared_state_gives_the_first_value():
    def forward(n, x, h):
        return n.rnn(n.a(x.transpose(1, 2)).transpose(1, 2), h)

    network, zeros = Network(forward, a=conv(3), rnn=nn.GRU(3, 4, batch_first=True)), np.zeros((1, 2, 4), np.float32)
    model = traced(network, x=(X, {1: "T"}), h=zeros)
    Metadata(state={"h": model.graph.outputs[1].name}).store(model)
    make_streaming(model, "T")
    assert_close(in_chunks(stepper(model), X, [1, 9]), eager(network, X, zeros)[:1])


def custom_cell(b, x):
    body = b.subgraph("body")
    total, frame = body.input("total", np.float32, [2, 3]), body.input("frame", np.float32, [2, 3])
    total = body.Sin(body.Add(total, frame))
    layout = {"scan_input_axes": [1], "scan_output_axes": [1]}
    return b.Scan(noise(2, 3), x, body=body.finish(total, total), num_scan_inputs=1, outputs=2, **layout)[1]


def along_time(function):
    return lambda b, x: b.Transpose(function(b, b.Transpose(x, perm=[0, 2, 1])), perm=[0, 2, 1])


BUILT = {
    "pads attribute": along_time(lambda b, x: b.Conv(x, noise(2, 3, 3), pads=[4, 0], dilations=[2], strides=[3])),
    "SAME_LOWER": along_time(lambda b, x: b.Conv(x, noise(2, 3, 2), auto_pad="SAME_LOWER")),
    "STFT": lambda b, x: b.STFT(b.Slice(x, [0], [1], [2]), 3, noise(8)),
    "Einsum": lambda b, x: b.Einsum(x, noise(3, 5), equation="btc,cd->btd"),
    "custom cell": custom_cell,
}


@pytest.mark.parametrize("name", BUILT)
def test_forms_that_pytorch_does_not_write(name):
    model = new_model("test")
    b = Builder(model.graph)
    y = BUILT[name](b, b.input("x", np.float32, [2, "T", 3]))
    y.dtype = model.graph.inputs[0].dtype
    b.finish(y)
    expected = Reference(model).run({"x": X}).values()
    make_streaming(model, "T")
    for cuts in chunkings(41):
        assert_close(in_chunks(stepper(model), X, cuts), expected)


def random_windows(random):
    """A chain of pads, crops and convolutions, none of which keeps a frame past the end."""
    model = new_model("test")
    b = Builder(model.graph)
    y = b.Transpose(b.input("x", np.float32, [2, "T", 3]), perm=[0, 2, 1])
    for before, after, crop, size, step, gap in random.integers(
        [0, 0, 0, 1, 1, 1], [5, 3, 3, 4, 3, 3], (3, 6)
    ).tolist():
        y = b.Slice(b.Pad(y, [0, 0, before, 0, 0, after], 1.0), [crop // 2], [-(after + crop % 2) or 10**10], [2])
        y = b.Conv(y, noise(3, 3, size) / 2, strides=[step], dilations=[gap])
    y = b.Transpose(y, perm=[0, 2, 1])
    y.dtype = model.graph.inputs[0].dtype
    b.finish(y)
    return model


def test_random_chains_of_windows():
    random, x, streams = np.random.default_rng(0), noise(2, 61, 3), 0
    for _ in range(25):
        model = random_windows(random)
        expected = Reference(model).run({"x": x}).values()
        try:
            make_streaming(model, "T")
        except DeploykitError as refusal:
            assert "before the start" in str(refusal)
            continue
        streams += 1
        for cuts in chunkings(61)[1:3]:
            assert_close(in_chunks(stepper(model), x, cuts), expected)
    assert streams >= 12


LOOK_AHEAD = {
    "LSTM node '/rnn/LSTM' looks ahead": Network(lambda n, x: n.rnn(x)[0], rnn=lstm(bidirectional=True)),
    "Conv node '/a/Conv' looks ahead": steady(lambda n, x: n.a(x), a=conv(3, padding=1)),
    "'/b/Conv' looks ahead": steady(lambda n, x: n.b(x) + x, b=conv(3, padding=1)),
    "'/c/Conv' looks ahead": steady(lambda n, x: n.c(x)[..., :-1], c=conv(3, padding=2)),
    "'/d/Conv' looks ahead": steady(lambda n, x: n.d(x), d=conv(3, padding=1, stride=2)),
    "'/e/Conv' looks ahead:": Network(lambda n, x: n.e(x.transpose(1, 2))[..., -1], e=conv(3, padding=1)),
    "Pad node .* 'reflect'": steady(lambda n, x: n.a(F.pad(x, (2, 0), mode="reflect")), a=conv(3)),
    "ReduceMean node .* looks ahead": Network(lambda n, x: x - x.mean(1, keepdim=True)),
    "Softmax node .* looks ahead": Network(lambda n, x: x.softmax(1)),
    "MatMul node .* looks ahead": Network(lambda n, x: (x @ x.transpose(1, 2)) @ x),
    "InstanceNormalization node .* looks ahead": steady(lambda n, x: n.a(x), a=nn.InstanceNorm1d(3)),
    "Div node .* length": Network(lambda n, x: x / x.shape[1]),
    "Slice node .* run time": Network(lambda n, x: x.flip(1)),
    "Slice node .* last frame": Network(lambda n, x: x[:, -3:]),
    "Gather node .* last frame": Network(lambda n, x: x[:, 0]),
    "Reshape node .* regroups": Network(lambda n, x: x.reshape(2, 3, -1).reshape(1, -1, 2, 6)),
    "Expand node .* length": Network(lambda n, x: x[..., :1].expand(-1, -1, x.shape[1]).sum(2)),
    "ConvTranspose node .* several": steady(lambda n, x: n.a(x), a=nn.ConvTranspose1d(3, 3, 2, stride=2)),
    "Range node .* length": Network(lambda n, x: x + torch.arange(x.shape[1])[:, None]),
    "MaxPool node": steady(lambda n, x: F.max_pool1d(x, 2, ceil_mode=True)),
}


@pytest.mark.parametrize("message", LOOK_AHEAD)
def test_refusals_name_the_layer(message):
    with pytest.raises(DeploykitError, match=message):
        streamed(LOOK_AHEAD[message])


def test_sizes_must_be_named_and_the_state_fixed():
    model = traced(STEADY["simple RNN"], x=(X, {0: "batch", 1: "time"}))
    with pytest.raises(DeploykitError, match="Did you mean 'time'"):
        make_streaming(model, "tim")
    with pytest.raises(DeploykitError, match="axis 0 of input 'x'"):
        make_streaming(model, "time")
