"""Against eager PyTorch at length 1, an odd length, a multiple of the traced one, and two batches."""

import copy
from collections import namedtuple

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves

import deploykit
from deploykit.graph.files import load_model
from deploykit.graph.reference import Reference

SIZES = [(1, 1), (3, 7), (2, 24)]
FRAMES = {"x": ["B", "T", 5]}
WINDOWS = (3, 2), (1, 2), (2, 1), (2, 3)  # size, dilation, padding and stride
pytestmark = [
    pytest.mark.filterwarnings("ignore:LSTM with projections", "ignore::DeprecationWarning"),
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def frames(batch, length):
    return {"x": torch.randn(batch, length, 5)}


def ragged(batch, length):
    return frames(batch, length) | {"lengths": torch.tensor([length // 2 + 1, max(length - 2, 1), 1][:batch])}


def assert_same(runner, method, make_inputs, sizes=SIZES):
    for batch, length in sizes:
        inputs = make_inputs(batch, length)
        expected, got = tree_leaves(method(*inputs.values())), runner.run({n: x.numpy() for n, x in inputs.items()})
        for want, (name, have) in zip(expected, got.items(), strict=True):
            assert have.shape == want.shape, name
            assert_allclose(have, want.detach(), atol=2e-5, err_msg=name)


def artifact_of(graph):
    return deploykit.load(deploykit.compile(graph.path, graph.path.with_name("artifact")).artifact)


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.tanh = nn.RNN(5, 4, num_layers=2, batch_first=True)
        self.relu = nn.RNN(5, 3, nonlinearity="relu", bidirectional=True, bias=False)
        self.lstm = nn.LSTM(5, 6, num_layers=2, bidirectional=True, batch_first=True, dropout=0.5)
        self.gru = nn.GRU(5, 7, bias=False, batch_first=True)
        self.projected = nn.LSTM(5, 6, num_layers=2, proj_size=3, bidirectional=True, batch_first=True)
        self.first = nn.Parameter(torch.randn(1, 1, 7))

    def forward(self, x):
        learned = self.first.expand(-1, x.size(0), -1).contiguous()
        return self.tanh(x)[1], self.relu(x.transpose(0, 1))[0], self.lstm(x), self.gru(x, learned), self.projected(x)


def test_every_layer_through_a_real_artifact(export):
    graph = export(net := Layers(), shape=FRAMES)
    assert net.training and net.lstm.training
    assert [graph.operators.count(kind) for kind in ("RNN", "LSTM", "GRU", "Scan")] == [3, 2, 1, 4]
    assert_same(graph, net.eval(), frames)
    assert_same(artifact_of(graph), net, frames)


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(5, 4, bidirectional=True, batch_first=True)
        self.projected = nn.LSTM(5, 4, proj_size=2, bidirectional=True)
        self.gru = nn.GRU(5, 3, num_layers=2)

    def forward(self, x, lengths):
        packed = pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        (y, state), (p, last) = self.lstm(packed), self.projected(packed)
        short, _ = pad_packed_sequence(y, batch_first=True)
        whole, counts = pad_packed_sequence(p, padding_value=-1.0, total_length=x.size(1))
        return short, short.mean(1), state, whole, counts, last

    def descending(self, x, lengths):
        lengths, order = lengths.sort(descending=True)
        return self.gru(nn.utils.rnn.pack_padded_sequence(x[order].transpose(0, 1), lengths))[1]

    def given_sorted(self, x, lengths):
        return self.gru(pack_padded_sequence(x, lengths, batch_first=True))[1]


def test_packed_sequences_through_a_real_artifact(export):
    net, keys = Packed(), {"shape": FRAMES | {"lengths": ["B"]}, "dtype": {"lengths": "int64"}}
    assert_same(export(net.descending, **keys), net.descending, ragged)
    assert_same(export(net.given_sorted, **keys), net.given_sorted, ragged, [(1, 9)])
    graph = export(net, **keys)
    assert_same(graph, net, ragged)
    assert_same(artifact_of(graph), net, ragged)


class Around(nn.Module):
    def __init__(self):
        super().__init__()
        self.see = nn.Sequential(
            nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten()
        )
        self.embed, self.gru = nn.Embedding(9, 4), nn.GRU(16, 8, batch_first=True)
        self.attend = nn.MultiheadAttention(8, 2, batch_first=True)

    def watch(self, video, tokens):
        batch, length, *picture = video.shape
        assert length < 1000 and tokens.min() >= 0
        if video.size(2) != 2:
            raise ValueError("two channels")
        seen = self.see(video.reshape(batch * length, *picture)).view(batch, length, -1)
        y, _ = self.gru(torch.cat([seen, self.embed(tokens)], -1))
        scale = float(y.size(-1)) ** -0.5
        return {"attended": self.attend(y, y, y)[0] * scale, "last": y[:, -1]}


@pytest.mark.slow
def test_video_tokens_and_attention_through_a_real_artifact(export):
    def inputs(batch, length):
        return {"video": torch.randn(batch, length, 2, 6, 6), "tokens": torch.randint(9, (batch, length))}

    net = Around().eval()
    graph = export(net.watch, example=inputs(1, 4), shape={"video": ["B", "T", 2, 6, 6], "tokens": ["B", "T"]})
    assert [tensor.name for tensor in graph.result.outputs] == ["attended", "last"]
    assert_same(graph, net.watch, inputs)
    assert_same(artifact_of(graph), net.watch, inputs)


class Idioms(nn.Module):
    """What PyTorch's own exporter refuses or gets wrong."""

    def __init__(self):
        super().__init__()
        self.norm, self.pair, self.pool = nn.RMSNorm(5), nn.Bilinear(5, 5, 2), nn.AdaptiveMaxPool2d((None, 3))
        self.register_buffer("window", torch.hann_window(4))

    def forward(self, x):
        channels, signal = x.transpose(1, 2), x.flatten(1)
        whole = (x * 2).long()
        spectrum = torch.stft(signal, 4, 2, window=self.window, return_complex=True)
        return (
            nn.functional.max_pool1d(channels, x.size(1)),
            nn.functional.avg_pool1d(channels, channels.shape[2:]),
            nn.functional.adaptive_avg_pool1d(channels, 3),
            self.pool(x.unsqueeze(1)),
            self.pair(self.norm(x), x.data),
            x.diff(dim=1, prepend=x[:, :1] / 2),
            x.flatten(0, 1).t().unfold(0, 3, 2),
            signal.unfold(-1, 4, 3),
            torch.abs(spectrum.transpose(1, 2)[..., 1:]),
            torch.view_as_real(spectrum),
            torch.fft.rfft(x, 8, norm="ortho").imag,
            torch.istft(spectrum.abs().sigmoid() * spectrum, 4, 2, window=self.window, length=signal.size(1)),
            torch.istft(
                torch.polar(spectrum.abs().sqrt(), spectrum.angle()), 4, 1, 3, self.window[1:], normalized=True
            ),
            torch.fft.irfft(torch.complex(x, x * x) * torch.fft.rfft(x, 8).conj() + 1),
            torch.atan2(whole.float(), whole.flip(2).float()),
            whole // 2 + x // 0.5 + -(-x.size(1) // 4) + torch.count_nonzero(whole, 1).unsqueeze(1),
            (x > 0).cumsum(1) + 7 // (2 * whole + 1) + (x.size(1) - 9) // 4 + nn.functional.logsigmoid(x * 40) / 40,
            x.clone().index_add_(2, torch.tensor([0, 2, 2]), x[..., :3]),
            torch.hstack([x.narrow(1, -1, 1), x.take_along_dim(x.argmax(1, keepdim=True), 1)]),
            torch.logaddexp(x.mT, torch.linspace(-1, 2, x.size(1))),
            nn.functional.max_pool2d(nn.functional.layer_norm(x, x.shape[1:]).unsqueeze(1), (x.size(1), 2)),
            x.roll(3, 1) + torch.roll(x, (-9, 1), (1, 2)) + x.roll(11),
            nn.functional.fold(nn.functional.unfold(x.unsqueeze(1), *WINDOWS), x.shape[1:], *WINDOWS),
        )


class Resampled(nn.Module):
    def forward(self, x):
        x, resized = x.transpose(1, 2), nn.functional.interpolate
        return resized(x, size=50), resized(x, scale_factor=1.05), resized(x, size=3 * x.size(2))


def test_nearest_frames_are_pytorch_s_at_every_length(export):
    model = artifact_of(export(net := Resampled(), shape={"x": [1, "T", 2]}))
    for length in range(2, 200):
        x = torch.randn(1, length, 2)
        np.testing.assert_equal(list(model.run({"x": x.numpy()}).values()), [y.numpy() for y in net(x)])


def test_pools_spectra_and_other_idioms(captured):
    captured(Idioms(), ("B", "T", 5))


@pytest.mark.slow
def test_pools_spectra_and_other_idioms_through_a_real_artifact(export):
    graph = export(net := Idioms(), shape=FRAMES)
    assert_same(graph, net, frames)
    assert_same(artifact_of(graph), net, frames)


class Squeezing(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(5, 4, batch_first=True), nn.Linear(4, 1)

    def forward(self, x):
        y, h = self.gru(x)
        return self.head(h.squeeze()).squeeze().sigmoid(), self.head(y.squeeze(1))


def test_squeeze_keeps_a_batch_or_a_length_of_one(export):
    artifact = artifact_of(export(net := Squeezing(), shape=FRAMES))
    for batch, length in SIZES:
        x = torch.randn(batch, length, 5)
        got = list(artifact.run({"x": x.numpy()}).values())
        assert [result.shape for result in got] == [(batch,), (batch, length, 1)]
        for want, have in zip(net(x), got, strict=True):
            assert_allclose(have.ravel(), want.detach().ravel(), atol=2e-5)


class OwnCell(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.h0 = nn.Linear(8, 6), nn.Parameter(torch.randn(3))

    def forward(self, x, h):
        keep, new = self.gate(torch.cat([x, h], -1)).chunk(2, -1)
        return torch.lerp(new.sin(), h, keep.sigmoid())


class Cells(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru, self.rnn = nn.LSTMCell(5, 4), nn.GRUCell(4, 4), nn.RNNCell(4, 5, nonlinearity="relu")
        self.own = OwnCell()

    def forward(self, x, state: tuple[tuple[Tensor, Tensor], Tensor], r, o):
        h, c = self.lstm(x, state[0])
        g = self.gru(h, state[1])
        r = self.rnn(g, r)
        o = self.own(r, o)
        return 2 * o, ((h, c), g), r, o


@pytest.mark.parametrize("loop", [None, "T"])
def test_cells_as_a_step_and_in_a_loop_through_real_artifacts(export, loop):
    net, widths = Cells(), {"h": 4, "c": 4, "g": 4, "r": 5, "o": 3}
    batch = "B" if loop else 3
    shape = {"x": [batch, 5]} | {name: [batch, width] for name, width in widths.items()}
    graph = export(net, shape=shape, state={name: name + "n" for name in widths}, initial={"o": "own.h0"}, loop=loop)
    x, zero = torch.randn(7, 3, 5), torch.zeros(3, 4)
    states, expected = [((zero, zero), zero), torch.zeros(3, 5), net.own.h0.expand(3, 3)], []
    for frame in x:
        y, *states = net(frame, *states)
        expected.append(y.detach())
    model = artifact_of(graph)
    if loop:
        got = model.run({"x": x.numpy()})["output"]
    else:
        stream = model.stream()
        got = [stream.step({"x": frame})["output"] for frame in x.numpy()]
    assert_allclose(got, np.stack(expected), atol=1e-5)


def test_a_bare_cell_returns_its_state(export):
    cell, x = nn.GRUCell(5, 4), torch.randn(3, 1, 5)
    graph = export(cell, shape={"input": [1, 5], "hx": [1, 4]}, state={"hx": "hn"})
    got = Reference(load_model(graph.path)).run_sample({"input": x.numpy()})
    assert_allclose(got["output"][1], cell(x[1], cell(x[0])).detach(), atol=1e-6)


@pytest.mark.parametrize("shape", [{}, {"h": [2, 1, 4], "c": [2, 1, 4]}])
def test_given_first_states_and_an_example_without_names(export, shape):
    lstm, x, h, c = nn.LSTM(5, 4, 2), torch.randn(9, 1, 5), torch.randn(2, 1, 4), torch.randn(2, 1, 4)
    graph = export(
        lstm, example=(x[:3], (h, c)), shape=shape and shape | {"input": ["T", 1, 5]}, outputs=["y", "_", "cn"]
    )
    names = list(shape) or ["hx_0", "hx_1"]
    assert graph.shapes == {"input": ["T", 1, 5], names[0]: [2, 1, 4], names[1]: [2, 1, 4]}
    got, (y, (_, cn)) = graph.run({"input": x, names[0]: h, names[1]: c}), lstm(x, (h, c))
    assert list(got) == ["y", "cn"]
    assert_allclose(got["y"], y.detach(), atol=1e-6)
    assert_allclose(got["cn"], cn.detach(), atol=1e-6)


def test_the_time_axis_is_found_beside_lengths_and_without_a_batch(export):
    example = (torch.zeros(2, 6, 5), torch.tensor([6, 3]))
    assert export(Packed().given_sorted, example=example).shapes == {"x": [2, "T", 5], "lengths": [2]}
    graph = export(gru := nn.GRU(5, 4), example=np.zeros((3, 5)))
    assert_same(graph, gru, lambda batch, length: {"input": torch.randn(length, 5)})


class Options(nn.Module):
    def forward(self, x, unused, double=False, mask=None):
        return namedtuple("Result", "y same loss")(x * 2 if double else x, x, None)


def test_fixed_arguments_unused_inputs_and_named_results(export):
    graph = export(Options(), shape={"x": ["T"], "unused": [1]}, fix={"double": True})
    got = graph.run({"x": np.float32([1, 2]), "unused": np.float32([0])})
    assert {name: array.tolist() for name, array in got.items()} == {"y": [2, 4], "same": [1, 2]}


def test_a_half_or_wrapped_live_module_is_left_as_it_was(export):
    gru = nn.GRU(5, 4, batch_first=True).half()
    graph = export(nn.DataParallel(gru), shape={"input": ["B", "T", 5]})
    assert gru.weight_hh_l0.dtype == torch.float16
    assert_same(graph, copy.deepcopy(gru).float(), lambda batch, length: {"input": torch.randn(batch, length, 5)})


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.gru = OwnCell(), nn.GRU(5, 2, batch_first=True)

    def forward(self, x):
        steps, h = x.unbind(1), torch.zeros(x.size(0), 3)
        stacked, joined = [], []
        for t in range(len(steps)):
            h = self.cell(steps[t], h)
            stacked.append(h)
            joined.append(h.unsqueeze(1))
        return torch.stack(stacked, 1), torch.cat(joined, 1), self.gru(x)[0]


def test_a_torchscript_loop_through_a_real_artifact(export, tmp_path):
    torch.jit.script(net := Scripted()).save(tmp_path / "scripted.pt")
    graph = export(tmp_path / "scripted.pt", shape=FRAMES)
    assert_same(graph, net, frames)
    assert_same(artifact_of(graph), net, frames)


def test_a_traced_torchscript_file(export, tmp_path):
    with pytest.warns(torch.jit.TracerWarning):
        torch.jit.trace(lstm := nn.LSTM(5, 4, batch_first=True), torch.randn(1, 3, 5)).save(tmp_path / "traced.pt")
    graph = export(tmp_path / "traced.pt", shape={"input": ["B", "T", 5]})
    assert_same(graph, lstm, lambda batch, length: {"input": torch.randn(batch, length, 5)})


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.encoder = nn.Embedding(7, 4), nn.LSTM(4, 6, batch_first=True)
        self.decoder, self.out = nn.LSTM(4, 6, batch_first=True), nn.Linear(12, 7)
        for weight in self.parameters():
            nn.init.normal_(weight)

    def forward(self, word):
        return self.encoder(self.embed(word))

    def step(self, token, state, memory):
        y, state = self.decoder(self.embed(token), state)
        attention = (y @ memory.transpose(1, 2)).softmax(-1)
        return self.out(torch.cat([y, attention @ memory], -1)), state, attention


@pytest.mark.parametrize("batch", [1, "B"])
def test_a_step_takes_its_inputs_from_the_encoder(export, batch):
    decode = {"step": "step", "token": "token", "logits": "logits", "start": 0, "end": 6, "max_length": 5}
    decode |= {"feed": {"h": "h0", "c": "c0", "memory": "y"}, "state": {"h": "hn", "c": "cn"}}
    net, keys = Translator(), {"shape": {"word": [batch, "T"]}, "dtype": {"word": "int64"}}
    graph = export(net, outputs=["y", "h0", "c0"], decode=decode, **keys)
    for word in torch.randint(6, (4, 1, 9)):
        (memory, state), tokens = net(word), [0]
        while len(tokens) <= 5 and tokens[-1] != 6:
            logits, state, _ = net.step(torch.tensor([tokens[-1:]]), state, memory)
            tokens.append(int(logits.argmax()))
        assert graph.run({"word": word})["tokens"][0].tolist() == (tokens[1:] + [6] * 5)[:5]
