"""Python's loops and branches, in the spellings that people use."""

import math
from functools import reduce

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves

import deploykit


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.lstm, self.fc = nn.GRUCell(4, 4), nn.LSTMCell(4, 4), nn.Linear(4, 4)
        self.gru, self.conv = nn.GRU(4, 4, batch_first=True), nn.Conv1d(4, 4, 3, 2, 1)
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(10))
        self.register_buffer("steps", torch.tensor([2, 3]))


class Loops(Base):
    def appended_from_none(self, x):
        state, ys = None, []
        for frame in x.transpose(0, 1):
            state = self.lstm(frame, state)
            ys += [state[0]]
        return torch.stack(ys, 1), ys[-1], state[1]

    def backwards(self, x):
        h, ys = x.new_zeros(len(x), 4), []
        for t in range(x.size(1) - 1, -1, -1):
            h = self.cell(x[:, t, :], h)
            ys.insert(0, h)
        return torch.stack(ys).transpose(0, 1)

    def written_into_a_tensor(self, x):
        out, h = torch.FloatTensor(x.size(0), x.size(1), 8), None
        for t, (a, b) in enumerate(zip(x.unbind(1), reversed(x.unbind(1)), strict=True)):
            h = self.cell(a + b, h)
            out[:, t, :4] = h
            out[:, t, 4:] = b
        return out

    def concatenated_as_they_come(self, x):
        out, h = torch.tensor([]), None
        for frame in x.chunk(x.size(1), dim=1):
            h = self.cell(frame.squeeze(1), h)
            out = torch.cat((out, h.unsqueeze(1)), 1)
        return out

    def while_counting(self, x):
        t, total = 0, 0
        while t < x.shape[1]:
            total = total * 0.5 + x[:, t] * t
            t += 1
        return total / t

    def ended_by_a_value(self, x):
        h, ys = x[:, 0], []
        for _ in range(12):
            h = h * 0.7
            ys.append(h)
            if h.abs().max().item() < 0.3:
                break
        return torch.stack(ys), h


class MoreLoops(Base):
    def first_trip_apart(self, x):
        for t in range(x.size(1)):
            if t == 0:
                h = self.fc(x[:, 0])
                out = h[:, None]
            else:
                h = self.cell(x[:, t], h)
                out = torch.cat([out, h[:, None]], 1)
        return out

    def from_the_second(self, x):
        hs = [x[:, 0]]
        for t in range(1, x.size(1)):
            hs.append(self.cell(x[:, t] - x[:, t - 1], hs[-1]))
        return torch.stack(hs, 1)

    def nested_with_layers(self, x):
        hs, ys = [torch.zeros(x.size(0), 4) for _ in range(10)], []
        for t in range(x.size(1)):
            y = x[:, t]
            for n in range(len(self.layers)):
                y = hs[n] = torch.tanh(self.layers[n](y) + hs[n])
            ys.append(y.unsqueeze(1))
        return torch.cat(ys, dim=1)

    def nested_over_rows(self, x):
        out = torch.zeros_like(x)
        for b in range(len(x)):
            h = torch.zeros(4)
            for t in range(x.size(1)):
                h += x[b][t]
                out[b, t] = h
        return out

    def reading_its_own_output(self, x):
        h = x.new_zeros(x.size(1) + 1, x.size(0), 4)
        for t in range(x.size(1)):
            h[t + 1] = self.cell(x[:, t], h[t].clone())
        return h[1:]

    def list_made_beforehand(self, x):
        ys, h = [None] * x.size(1), None
        for t in reversed(range(len(ys))):
            ys[t] = h = self.cell(x[:, t], h)
        return torch.stack(ys, 1)

    def comprehensions(self, x):
        ys = [self.fc(frame) for frame in x.unbind(1)]
        best = torch.stack([y * n for n, y in enumerate(ys[::-1], 1)])
        return best, sum(y.sum() for y in ys), reduce(lambda a, b: a / 2 + b, ys)

    def blocks(self, x):
        h, ys = None, []
        for start in range(0, x.size(1), 3):
            y, h = self.gru(x[:, start : start + 3], h)
            ys.append(y)
        return torch.cat(ys, 1), torch.cat([block.flip(1) for block in x.split(4, 1)], 1)

    def after_a_convolution(self, x):
        x, state = self.conv(x.transpose(1, 2)), {"h": None, "n": 0}
        for t in range(x.size(2)):
            state["h"], state["n"] = self.cell(x[..., t], state["h"]), state["n"] + 2
        return state["h"] / state["n"]

    def skipping(self, x):
        self.h = torch.zeros(x.size(0), 4)
        for t in range(x.size(1)):
            if t % 2 == 1:
                continue
            if x[0, t, 0] > 0:
                self.h = self.cell(x[:, t], self.h)
        return self.h

    def while_a_value(self, x):
        h, count = x.sum(1), 0
        while h.norm() > 0.5 and count < 50:
            h, count = h / 2, count + 1
        return h + count

    def attending_to_its_past(self, x):
        past = x[:, :1]
        for t in range(x.size(1)):
            past = torch.cat([past, torch.tanh(past.mean(1, keepdim=True) + x[:, t : t + 1])], 1)
        return past

    def in_a_helper(self, x):
        def step(frame):
            nonlocal h
            h = self.cell(frame, h)
            return h, -h

        h = None
        ups, downs = zip(*[step(x[:, t]) for t in range(x.size(1))], strict=True)
        return torch.stack(ups), torch.cat(downs)


class Numbers(Base):
    def arithmetic_on_sizes(self, x):
        length = int(x.size(1))
        padded = functional.pad(x, (0, 0, 0, math.ceil(length / 4) * 4 - length))
        half = x[:, : max(1, int(length * 0.3))]
        return padded.view(len(x), -1, 16), half / math.sqrt(length), x[:, -min(length, 5) :] * float(length)

    def branches_on_sizes(self, x):
        if x.size(1) < 6:
            x = torch.cat([x, x.new_zeros(len(x), 6 - x.size(1), 4)], 1)
        elif x.size(1) > 500:
            x = x[:, :500]
        return self.gru(x)[0], x * (2 if len(x) == 1 else 3)

    def branches_on_values(self, x):
        if x.mean() > 0 and not (x > 100).any():
            return self.fc(x)
        y = x.clone()
        if x[0, 0, 0].item() < 0.2:
            y[:, 0] = 1
        return y

    def lengths_through_python(self, x):
        lengths = ((x[..., 0] > 0).sum(1) + 1).clamp(max=x.size(1))
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths.tolist(), batch_first=True, enforce_sorted=False)
        y, _ = nn.utils.rnn.pad_packed_sequence(self.gru(packed)[0], batch_first=True)
        lasts = torch.stack([y[b, n - 1] for b, n in enumerate(lengths.cpu().numpy())])
        return y, lasts, x[:, : max(lengths.tolist())]

    def constants_stay_python(self, x):
        for n in range(self.steps[0]):
            x = self.layers[n](x)
        scale = torch.from_numpy(np.arange(4, dtype=np.float32))
        return x * scale * torch.tensor([2.0, 3.0]).prod().item() if self.steps.sum() > 4 else -x


class Short(Base):
    """What runs only at some lengths, or in some iterations, must not fail at the others."""

    def one_row_broadcasts(self, x):
        chosen = x[0, x[0, :, 0] > 0]
        return x - x[:, 1:2] if x.size(1) > 1 else x, x * chosen[-1:] if len(chosen) else x

    def last_valid_row(self, x):
        length = (x[0, :, 0] > 0).sum().clamp(min=1)
        lasts = [x[:, n - 1 : n] for n in (length, int(length), int(length))]
        return x - lasts[0], self.cell(lasts[1].squeeze(1)), lasts[2].expand(-1, 3, -1)

    def longer_than_the_batch_may_be(self, x):
        return x.new_ones(len(x), int((x[..., 0] > -9).sum(1).max()), 4)

    def layer_after_the_first(self, x):
        y = x[:, 0]
        for t in range(x.size(1)):
            if t > 0:
                y = y / 2 + functional.avg_pool1d(x.mT, 2).mean(-1)
        return y

    def row_of_a_table(self, x):
        row = self.fc.weight[x.size(1)] if x.size(1) < 4 else None
        if x.size(1) % 2 == 0:
            pairs = torch.arange(x.size(1)).view(-1, 2)
            x = x[:, pairs].sum(2)
        return x if row is None else x * row

    def index_after_the_first(self, x):
        level, ys, places = None, [], torch.arange(x.size(1))
        for t in range(x.size(1)):
            ys.append(x[0, t] if level is None else self.fc.bias.gather(0, (level - 1).long()))
            level = x[0, t].abs().clamp(max=2) + 1
        sums = [x[0, 0] if t == 0 else x[0].index_select(0, places[t, None] - 1)[0] * t for t in range(x.size(1))]
        return torch.stack(ys), torch.stack(sums)

    def sizes_of_no_iteration(self, x):
        ahead = [x[:, t + 1 : t + 2] - x for t in range(1, x.size(1)) if t + 1 < x.size(1)]
        return torch.cat([x, *ahead]), torch.cat([x[0], *[x[0, 2:] * t for t in range(2, x.size(1))]])

    def nothing_left(self, x):
        rest, h = x[0, 2:], torch.zeros_like(x[:, 0])
        for frame in x.unbind(1):
            h[frame[:, 0] > 0.5] = self.cell(frame[frame[:, 0] > 0.5], h[frame[:, 0] > 0.5])
        return rest[rest[:, 0].argsort()], rest.roll(1, 0), rest.unique(), h

    def product_read_in_a_branch(self, x):
        y = (x[0, :1] @ self.fc.weight + self.fc.bias) * 2 * 3
        return y + y * y if x.sum() > 0 else y


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in vars(Short) if not name.startswith("_")])
def test_the_library_runs_at_every_length(tmp_path, name):
    method = getattr(Short(), name)
    exported = deploykit.export(method, tmp_path / "model.onnx", shape={"x": ["B", "T", 4]}, limit={"B": 3, "T": 20})
    model = deploykit.load(deploykit.compile(exported.path, tmp_path / "artifact").artifact)
    for length in range(1, 8):
        x = torch.randn(2, length, 4)
        for want, have in zip(tree_leaves(method(x)), model.run({"x": x.numpy()}).values(), strict=True):
            np.testing.assert_allclose(have, want.detach(), atol=1e-4, rtol=1e-4, strict=True)


def cases(kind, *marks):
    names = [name for name in vars(kind) if not name.startswith("_")]
    return [pytest.param(kind, name, id=name, marks=marks) for name in names]


@pytest.mark.parametrize(("kind", "name"), cases(Loops) + cases(MoreLoops, pytest.mark.slow))
def test_a_loop_stays_a_loop(captured, kind, name):
    assert {"Scan", "Loop"} & set(captured(getattr(kind(), name)))


@pytest.mark.parametrize(("kind", "name"), cases(Numbers))
def test_numbers_and_branches(captured, kind, name):
    captured(getattr(kind(), name))


@pytest.mark.parametrize(("name", "layer"), [("appended_from_none", "LSTM"), ("backwards", "GRU")])
def test_a_cell_in_a_loop_is_one_fused_layer_even_at_a_fixed_length(export, name, layer):
    method, x = getattr(Loops(), name), torch.randn(2, 50, 4)
    graph = export(method, shape={"x": [2, 50, 4]})
    assert graph.operators.count(layer) == 1 and not {"Scan", "Loop"} & set(graph.operators)
    expected = method(x)[0] if layer == "LSTM" else method(x)
    assert np.allclose(next(iter(graph.run({"x": x}).values())), expected.detach(), atol=1e-5)


class Scripted(Base):
    def forward(self, x):
        h, ys, t = torch.zeros(x.size(0), 4), [], 0
        while t < x.size(1):
            h = self.cell(x[:, t], h)
            if bool(h.sum() > 0):
                h = -h
            ys.append(h)
            t += 1
        return torch.stack(ys, 1)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_loops_and_branches(captured):
    assert {"Scan", "If", "GRU"} <= set(captured(torch.jit.script(Scripted())))
