import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from deploykit import DeploykitError
from deploykit.graph.build import Builder, new_model
from deploykit.graph.metadata import Metadata
from deploykit.graph.reference import Reference
from deploykit.passes.streaming import make_streaming
from tests.passes.graphs import Network, assert_close, assert_valid, eager, noise, traced
from tests.passes.streaming.networks import LOOK_AHEAD, STEADY, UNSTEADY, conv, lstm, steady

NETWORKS = STEADY | UNSTEADY | {name: network for name, (_, network) in LOOK_AHEAD.items()}
X = noise(2, 41, 3)


def streamed(network, opset=17):
    model = traced(network, opset, x=(noise(2, 30, 3), {1: "T"}))
    make_streaming(model, "T")
    assert_valid(model)
    return model


def chunkings(length):
    random = np.random.default_rng(0)
    return [[], range(1, length), *(np.sort(random.choice(range(1, length), n, replace=False)) for n in (4, 12))]


def in_chunks(model, x, cuts, **others):
    return joined(Reference(model), x, cuts, **others)


def joined(inference, x, cuts, **others):
    chunks = np.split(x, [*cuts, *[x.shape[1]] * inference.interface.flushes], axis=1)
    return inference.interface.join(inference.run_stream([{"x": chunk} | others for chunk in chunks])).values()


@pytest.mark.parametrize("name", NETWORKS)
def test_any_chunking_gives_the_whole_sequences_results(name):
    model = streamed(NETWORKS[name])
    assert (Metadata.of(model).stream, Metadata.of(model).delay) == ("T", LOOK_AHEAD.get(name, [0])[0])
    reference = Reference(model)
    for length, cuts in zip([41, 41, 40, 39], chunkings(39), strict=True):
        assert_close(joined(reference, X[:, :length], cuts), eager(NETWORKS[name], X[:, :length]))


def test_each_call_gives_all_that_its_input_so_far_decides():
    network = UNSTEADY["summaries after a stride"]
    calls, counts = [{"x": X[:, [index]]} for index in range(11)], []
    for end, results in enumerate(Reference(streamed(network, opset=18)).run_stream(calls), 1):
        frames, *summaries = results.values()
        counts.append(frames.shape[1])
        if end >= 3:
            assert_close(summaries, eager(network, X[:, :end])[1:])
        else:
            assert all(np.isnan(summary).all() for summary in summaries)
    assert counts == [0, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1]


def test_labels_and_flags_are_blank_until_a_layer_that_looks_ahead_has_given_a_frame():
    def forward(layers, x):
        scores = layers.centred(x.transpose(1, 2)).amax(2)
        return scores, scores.argmax(1), scores > -100

    network = Network(forward, centred=nn.Conv1d(3, 4, 3, padding=1))
    first, second, flush = Reference(streamed(network)).run_stream([{"x": x} for x in np.split(X[:, :2], [1, 2], 1)])
    scores, labels, flags = first.values()
    assert np.isnan(scores).all() and (labels == -1).all() and not flags.any()
    assert all((result >= 0).all() for result in list(second.values())[1:])
    assert_close(flush.values(), eager(network, X[:, :2]))


def test_an_input_without_time_sets_the_first_state_and_joins_each_frame():
    def forward(n, x, speaker):
        return n.rnn(torch.cat([x, speaker[:, None].expand(-1, x.shape[1], -1)], 2), speaker[None].tanh())[0]

    network, speaker = Network(forward, rnn=nn.GRU(7, 4, batch_first=True)), noise(2, 4)
    model = traced(network, x=(X, {1: "T"}), speaker=speaker)
    make_streaming(model, "T")
    assert_close(in_chunks(model, X, [1, 9], speaker=speaker), eager(network, X, speaker))


def test_a_declared_state_gives_the_first_value():
    def forward(n, x, h):
        return n.rnn(n.a(x.transpose(1, 2)).transpose(1, 2), h)

    network, zeros = Network(forward, a=conv(3), rnn=nn.GRU(3, 4, batch_first=True)), np.zeros((1, 2, 4), np.float32)
    model = traced(network, x=(X, {1: "T"}), h=zeros)
    Metadata(state={"h": model.graph.outputs[1].name}).store(model)
    make_streaming(model, "T")
    assert_close(in_chunks(model, X, [1, 9]), eager(network, X, zeros)[:1])


def custom_cell(b, x):
    body = b.subgraph("body")
    total, frame = body.input("total", np.float32, [2, 3]), body.input("frame", np.float32, [2, 3])
    total = body.Sin(body.Add(total, frame))
    layout = {"scan_input_axes": [1], "scan_output_axes": [1]}
    return b.Scan(noise(2, 3), x, body=body.finish(total, total), num_scan_inputs=1, outputs=2, **layout)[1]


def unfold(b, x):
    starts = b.Range(0, b.Sub(b.Gather(b.Shape(x), 1), 4), 3)
    return b.Gather(x, b.Add(b.Unsqueeze(starts, [1]), [0, 2, 4]), axis=1)


def along_time(function):
    return lambda b, x: b.Transpose(function(b, b.Transpose(x, perm=[0, 2, 1])), perm=[0, 2, 1])


BUILT = {
    "pads attribute": along_time(lambda b, x: b.Conv(x, noise(2, 3, 3), pads=[4, 0], dilations=[2], strides=[3])),
    "SAME_LOWER": along_time(lambda b, x: b.Conv(x, noise(2, 3, 2), auto_pad="SAME_LOWER")),
    "STFT": lambda b, x: b.STFT(b.Slice(x, [0], [1], [2]), 3, noise(8)),
    "Einsum": lambda b, x: b.Einsum(x, noise(3, 5), equation="btc,cd->btd"),
    "custom cell": custom_cell,
    "custom cell after a stride": lambda b, x: custom_cell(
        b, b.Slice(b.Pad(x, [0, 0, 0, 0, 2, 0]), [1], [10**10], [1], [3])
    ),
    "SAME with a stride": along_time(lambda b, x: b.Conv(x, noise(2, 3, 4), auto_pad="SAME_UPPER", strides=[2])),
    "unfold": unfold,
    "space to depth": lambda b, x: b.Transpose(
        b.SpaceToDepth(b.Unsqueeze(b.Pad(x, [0, 1, 1, 0, 0, 0]), [1]), blocksize=2), perm=[0, 2, 1, 3]
    ),
    "quantized": lambda b, x: b.DequantizeLinear(b.QuantizeLinear(x, 0.05, np.int8(1)), 0.05, np.int8(1)),
    "picked by data": lambda b, x: b.GatherElements(x, b.ArgMax(x, axis=2), axis=2),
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
        assert_close(in_chunks(model, X, cuts), expected)


REFUSED = {
    "LSTM node '/rnn/LSTM' looks ahead": Network(lambda n, x: n.rnn(x)[0], rnn=lstm(bidirectional=True)),
    "Slice node .* place": steady(lambda n, x: n.a(F.pad(x, (2, 0), mode="circular")), a=conv(3)),
    "ReduceMean node .* looks ahead": Network(lambda n, x: x - x.mean(1, keepdim=True)),
    "Softmax node .* looks ahead": Network(lambda n, x: x.softmax(1)),
    "MatMul node .* looks ahead": Network(lambda n, x: (x @ x.transpose(1, 2)) @ x),
    "InstanceNormalization node .* looks ahead": steady(lambda n, x: n.a(x), a=nn.InstanceNorm1d(3)),
    "Div node .* length": Network(lambda n, x: x / x.shape[1]),
    "Slice node .* run time": Network(lambda n, x: x.flip(1)),
    "Slice node .* last frame": Network(lambda n, x: x[:, -3:]),
    "Gather node .* last frame": Network(lambda n, x: x[:, 1]),
    "Reshape node .* regroups": Network(lambda n, x: x.reshape(2, 3, -1).reshape(1, -1, 2, 6)),
    "Expand node .* length": Network(lambda n, x: x[..., :1].expand(-1, -1, x.shape[1]).sum(2)),
    "Resize node .* grid": steady(lambda n, x: F.interpolate(x, scale_factor=2, mode="linear", align_corners=True)),
    "Pad node .* grows": Network(lambda n, x: F.pad(x, (0, 0, 0, x.shape[1]))),
    "Concat node .* mixes": Network(lambda n, x: torch.cat([x, x], 1)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals_name_the_layer(message):
    with pytest.raises(DeploykitError, match=message):
        streamed(REFUSED[message])


def test_sizes_must_be_named_and_the_state_fixed():
    model = traced(STEADY["simple RNN"], x=(X, {0: "batch", 1: "time"}))
    with pytest.raises(DeploykitError, match="Did you mean 'time'"):
        make_streaming(model, "tim")
    with pytest.raises(DeploykitError, match="axis 0 of input 'x'"):
        make_streaming(model, "time")


def test_summaries_of_infinities_are_those_of_the_whole_sequence():
    network = Network(lambda n, x: (x.mean(1), x.sum(1), x.amax(1), x.amin(1), x.cumsum(1)))
    x = X.copy()
    x[0, 3], x[0, 30, 0], x[1, 40, 1], x[1, :, 2] = -np.inf, np.inf, np.inf, -np.inf
    model = streamed(network)
    for cuts in chunkings(41):
        assert_close(in_chunks(model, x, cuts), eager(network, x))
