"""A recording holds each call whole: its arguments of every kind, and its results."""

from collections import OrderedDict, deque, namedtuple
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

import deploykit
from deploykit import DeploykitError
from deploykit.graph.files import load_model
from deploykit.graph.interface import model_interface
from deploykit.graph.reference import Reference
from deploykit.samples import Interface, Samples, Tensor

X = torch.randn(6, 1, 5, 2, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.out = nn.GRU(2, 8, batch_first=True), nn.Linear(8, 2)

    def forward(self, x):
        return self.out(self.gru(x)[0])


def exported(source, **keys):
    return deploykit.export(source, "m.onnx", data={"calibration": "calibration"}, **keys)


def results_and_recorded(source, **keys):
    """For each sample: the exported graph's results, and their counterparts in the recording."""
    reference = Reference(load_model(exported(source, **keys).path))
    interface, pairs = reference.interface, []
    for sample in Samples("calibration", interface):
        got = interface.join(reference.run_stream(list(interface.calls(sample.arrays))))
        pairs.append((got, sample.recorded and sample.recorded.like(got)))
    return pairs


def assert_gives(expected, source, **keys):
    pairs = results_and_recorded(source, **keys)
    for (got, recorded), wanted in zip(pairs, expected, strict=True):
        first = next(iter(got.values()))
        assert_allclose(first.squeeze(), wanted.detach().squeeze(), rtol=1e-4, atol=1e-5)
        for name in got:
            assert_allclose(recorded[name], got[name], rtol=1e-4, atol=1e-5)


class Mode(Enum):
    PLAIN, TWICE = 1, 2


@dataclass(slots=True, frozen=True)
class Window:
    past: torch.Tensor
    future: torch.Tensor | None = None

    @property
    def doubled(self):
        return 2 * self.past


class Batch:
    def __init__(self, x):
        self.x, self.mask, self.scale = x, None, 3


Pair = namedtuple("Pair", "x static")


class Takes(Net):
    def flags(self, x, in_units=False, *, how="mean", mode=Mode.PLAIN, floor=0.0, dtype=None, **more):
        y = self(x) * (50 if in_units is True else 1) * (2 if mode is Mode.TWICE else 1) + more.get("shift", 0)
        y = y.clamp(min=floor) + (dtype is torch.float32)
        return y.sum(1) if how == "sum" else y.mean(1)

    def nested(self, window, more, pair, batch):
        nothing = [window.future, more["static"], more["deep"][1], pair.static, batch.mask]
        assert isinstance(window, Window) and isinstance(more["deep"], list) and all(x is None for x in nothing)
        return self(window.doubled * more["deep"][0] + pair.x + batch.x * batch.scale)

    def numbers(self, x, gain, invert, weights):
        y = self(x) * gain + weights[1]
        return -y if invert else y

    def named(self, batch):
        return self(batch["x"]) * (2 if batch["kind"] == "loud" else 1)

    def masked(self, x, mask=None):
        return self(x if mask is None else x * mask)


@pytest.mark.parametrize("example", [None, X[0]], ids=["alone", "with an example"])
def test_arguments_that_are_no_tensors_are_passed_as_they_were(example):
    net, options = Takes(), {"how": "sum", "mode": Mode.TWICE, "floor": -np.inf, "dtype": torch.float32, "shift": 7}
    with deploykit.record(net.flags):
        expected = [net.flags(x, True, **options) for x in X]
    assert_gives(expected, net.flags, example=example)


def test_none_and_tensors_keep_their_places():
    net = Takes()
    calls = [(Window(x), {"static": None, "deep": [x.cos(), None]}, Pair(-x, None), Batch(x.sin())) for x in X]
    with deploykit.record(net.nested):
        expected = [net.nested(*call) for call in calls]
    for example in (None, calls[0]):
        assert_gives(expected, net.nested, example=example)
    assert [x.name for x in exported(net.nested).inputs] == ["window.past", "more.deep_0", "pair.x", "batch.x"]


def test_numbers_that_differ_between_calls_become_inputs():
    net = Takes()
    with deploykit.record(net.numbers):
        expected = [net.numbers(x, n / 2 if n else 1, n % 2 == 1, [0, n]) for n, x in enumerate(X)]
    assert_gives(expected, net.numbers)


def test_a_string_that_differs_is_refused_only_if_the_model_uses_it():
    net = Takes()
    with deploykit.record(net.named):
        expected = [net.named({"x": x, "kind": "loud", "file": f"{n}.wav", "log": print}) for n, x in enumerate(X)]
    assert_gives(expected, net.named)
    with deploykit.record(net.named):
        expected = [net.named({"x": x, "kind": kind}) for x in X for kind in ("soft", "loud")]
    with pytest.raises(DeploykitError, match=r"calls\.py:\d+.*'batch\.kind' is 'soft' in one recorded call and 'loud'"):
        exported(net.named)
    model = load_model(exported(net.named, fix={"batch.kind": "loud"}).path)
    assert_allclose(Reference(model).run({"batch.x": X[0].numpy()})["output"], expected[1].detach(), atol=1e-5)
    assert Samples("calibration", model_interface(model))[0].recorded.contradicts({"batch.kind": "loud"})


def test_what_no_input_can_hold_is_refused():
    net = Takes()
    with deploykit.record(net.flags):
        net.flags(X[0]), net.flags(X[1], mode=Mode.TWICE)
    with pytest.raises(DeploykitError, match="'mode' is PLAIN in one recorded call and TWICE in another"):
        exported(net.flags)
    with deploykit.record(net.masked):
        net.masked(X[0]), net.masked(X[1], X[2])
    with pytest.raises(DeploykitError, match="'mask' is None in some recorded calls"):
        exported(net.masked)


def test_the_arguments_reach_a_class_in_a_file():
    Path("net.py").write_text(
        "import torch\nclass Net(torch.nn.Module):\n"
        " def forward(self, window, pair): return window.past * (3 if window.future is pair.static else 1) + pair[0]"
    )
    exec(Path("net.py").read_text(), code := {})

    @dataclass
    class OnlyInTraining:
        past: torch.Tensor
        future: None = None

    with deploykit.record(net := code["Net"]()):
        for x in X:
            net(OnlyInTraining(x), Pair(x, None))
    for file in Path("calibration").iterdir():  # as in another process
        file.write_bytes(file.read_bytes().replace(b"OnlyInTraining", b"NotLoadedAtAll").replace(b":Pair", b":Gone"))
    assert_gives(4 * X, "net.py:Net")


class TimeFirstInside(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(2, 8, 2)

    def forward(self, x, h):
        y, h = self.gru(x.transpose(0, 1), h)
        return y.transpose(0, 1), y.flatten(0, 1), h


@pytest.mark.parametrize(("rows", "length"), [(3, 5), (5, 5), (2, 2)])
def test_a_row_has_its_own_part_of_a_batchs_results(rows, length):
    net, x, h = TimeFirstInside(), torch.randn(rows, length, 2), torch.randn(2, rows, 8)
    with deploykit.record(net):
        y, _, _ = net(x, h)
    assert_gives(y, net, outputs=["y", "folded", "last"])


def test_other_weights_give_other_results_than_the_recorded():
    with deploykit.record(net := Net()):
        expected = net(X[:, 0])
    with torch.no_grad():
        net.out.bias += 1
    (sample, *_) = Samples("calibration", Interface((Tensor("x", "float32", (1, "T", 2)),), (), (), {}, None))
    assert_allclose(sample.recorded.like({"y": net(X[0]).detach().numpy()})["y"], expected[:1].detach())


def test_a_wrapper_is_not_held_to_the_results_of_the_model_inside():
    class Doubled(nn.Module):
        def __init__(self, net):
            super().__init__()
            self.net = net

        def forward(self, x):
            return 2 * self.net(x)

    with deploykit.record(net := Net()):
        net(X[:, 0])
    assert deploykit.build(Doubled(net), calibration="calibration", fp32=True, seconds=0.01).passed


class Step(Net):
    def forward(self, x, h=None, gain=1):
        y, h = self.gru(x, h)
        return self.out(y) * gain, h


@pytest.mark.parametrize("keys", [{}, {"shape": {"x": [1, "T", 2]}, "stream": "T", "state": {"h": "output_1"}}])
def test_a_stream_has_its_results_if_it_was_recorded_from_its_start(keys):
    net, streams = Step(), torch.randn(3, 4, 1, 2, 2)
    starts = [net(X[0])[1], None, None]
    with deploykit.record(net):
        for stream, h in zip(streams, starts, strict=True):
            for x in stream:
                _, h = net(x, h, gain=3)
    (_, midway), *pairs = results_and_recorded(net, **keys)
    assert midway is None and len(pairs) == 2
    for (got, recorded), stream in zip(pairs, streams[1:], strict=True):
        assert_allclose(got["output"].reshape(8, 2), net(stream.reshape(1, 8, 2), gain=3)[0][0].detach(), atol=1e-5)
        assert_allclose(recorded["output"], got["output"], atol=1e-5)


@dataclass
class Steps:
    past: torch.Tensor
    state: torch.Tensor | None = None


def test_a_first_call_without_state_is_not_a_call_on_zeros():
    class WarmsUp(Net):
        """As in darts: the first call reads the whole window, and each later one only its newest value."""

        def forward(self, given):
            y, state = self.gru(given.past) if given.state is None else self.gru(given.past[:, -1:], given.state)
            return {"prediction": self.out(y[:, -1]), "state": state}

    net, expected = WarmsUp(), []
    with deploykit.record(net):
        for stream in X.split(3):
            results = [{"state": None}]
            for x in stream:
                results.append(net(Steps(x, results[-1]["state"])))
            expected.append(torch.stack([each["prediction"] for each in results[1:]]))
    assert_gives(expected, net)


def test_results_that_cannot_be_repeated_are_not_kept():
    def kept(net, between=lambda: None):
        with deploykit.record(net):
            net(X[0]), between(), net(X[1])
        return any(name.startswith("results/") for name in np.load("calibration/000.npz"))

    net, dropping = Net(), nn.Sequential(Net(), nn.Dropout(0.5))
    assert kept(net) and not kept(dropping) and kept(dropping.eval())
    assert not kept(net, lambda: nn.init.ones_(net.out.bias))
    assert not kept(nn.Sequential(Net(), nn.BatchNorm1d(5)))


def test_a_counter_makes_the_calls_a_stream():
    class Counting(Net):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x) / self.calls

    with deploykit.record(net := Counting()):
        for x in X:
            net(x)
    assert [np.load(file)["x"].shape for file in Path("calibration").iterdir()] == [X.shape]


class Switched(Net):
    """As in neuralforecast: `predict` turns the state on for its own calls, which take the last one's result."""

    carries, state = False, None

    def forward(self, batch):
        y, state = self.gru(batch["y"], self.state if self.carries else None)
        if self.carries:
            self.state = state
        return self.out(y[:, -1:])

    def predict(self, y):
        self.carries, self.state, results = True, None, []
        for step in range(3):
            results.append(y := self({"y": y, "mask": None if step else torch.ones_like(y)}))
        self.carries = False
        return torch.stack(results)


def test_a_live_module_starts_as_its_recorded_calls_did():
    with deploykit.record(net := Switched()):
        expected = [net.predict(x[:, :1]) for x in X]
    left = net.state
    assert_gives(expected, net)
    assert net.state is left and not net.carries
    assert "not with its present carries, state" in exported(net).notes[0]


def test_a_method_that_is_called_in_place_of_forward_is_named():
    class Policy(Takes):
        def predict(self, x):
            x = torch.as_tensor(x)
            return self.act(x).numpy(force=True)

        def act(self, x):
            return self.gru(x)[0]

    with pytest.raises(DeploykitError, match="It called `act`"), deploykit.record(net := Policy()):
        net.predict(X[0].numpy())
    with pytest.raises(DeploykitError, match="Take it inside the block"), deploykit.record(act := net.act):
        act(X[0])


def test_a_tensor_without_features_is_no_input():
    class Joins(Net):
        def forward(self, x):
            return super().forward(torch.cat([x["categories"].float(), x["reals"]], -1))

    with deploykit.record(net := Joins()):
        expected = net({"categories": torch.zeros(6, 5, 0, dtype=torch.int64), "reals": X[:, 0]})
    assert_gives(expected, net)
    assert [(x.name, x.shape) for x in exported(net).inputs] == [("x.reals", (1, "T", 2))]


def test_the_users_files_stay_in_the_folder():
    net, mine = Net(), [".git/HEAD", ".gitignore", "notes/a.txt", "labels.csv", "late.npz"]

    def write(names):
        for name in names:
            Path("calibration", name).parent.mkdir(parents=True, exist_ok=True)
            Path("calibration", name).write_text(name)

    write(mine[:3])
    with deploykit.record(net):
        net(X[0]), net(X[1])
    with deploykit.record(net):
        net(X[2])
        write(mine[3:])
    with pytest.raises(DeploykitError, match=r"did not make, such as late\.npz"), deploykit.record(net):
        pass
    assert [Path("calibration", name).read_text() for name in mine] == mine
    assert [file.name for file in Path("calibration").glob("0*")] == ["000.npz"]
    assert_allclose(np.load("calibration/000.npz")["x"], X[2])


def test_a_tuple_is_filled_up_with_none():
    class Unpacks(Net):
        def forward(self, given):
            x, static, scale, future = given
            return super().forward(x) * scale if static is future is None else x

    net, shape = Unpacks(), {"given_0": [1, "T", 2], "given_2": [1]}
    reference = Reference(load_model(deploykit.export(net, "m.onnx", shape=shape).path))
    got = reference.run({"given_0": X[0].numpy(), "given_2": np.float32([3])})
    assert_allclose(got["output"], net((X[0], None, 3, None)).detach(), atol=1e-5)


class Picky(Net):
    def forward(self, x, frames, modes, table):
        y = super().forward(torch.from_numpy(x).float())[:, frames]
        return y * (2 if isinstance(modes, set) and "loud" in modes else 1) + sum(table.values())


def test_arrays_slices_and_sets_are_passed_as_they_were():
    with deploykit.record(net := Picky(), "calibration"):
        expected = [net(x.double().numpy(), slice(1, None), {"loud"}, OrderedDict(values=3)) for x in X]
    assert_gives(expected, net)


def test_the_modules_own_hooks_count_once():
    net = Net()
    net.register_forward_pre_hook(lambda module, arguments: 2 * arguments[0])
    net.register_forward_hook(lambda module, arguments, y: y + 1)
    with deploykit.record(net, "calibration"):
        expected = [net(x) for x in X]
    assert_gives(expected, net)


def halved(x):
    return x / 2


def test_deques_functions_and_numpys_numbers_are_passed_as_they_were():
    class Applies(Net):
        def forward(self, window, steps, gain):
            return steps[1](steps[0](super().forward(sum(window)))) * window.maxlen * gain.item()

    with deploykit.record(net := Applies()):
        expected = [net(deque([x, x.cos()], 3), (nn.functional.gelu, halved), np.float32(2)) for x in X]
    assert_gives(expected, net)


def test_a_state_that_is_written_into_an_argument_must_be_returned():
    class Caches(Net):
        def forward(self, x, cache):
            y, cache["h"] = self.gru(x, cache["h"])
            return y

        def returning(self, x, cache):
            return self(x, cache), cache["h"]

    def recorded(name):
        with deploykit.record(getattr(net, name)):
            method = getattr(net, name)
            caches = [{"h": torch.zeros(1, 1, 8)} for _ in range(2)]
            return [[method(x, cache) for x in stream] for cache, stream in zip(caches, X.split(3), strict=True)]

    net = Caches()
    recorded("forward")
    with pytest.raises(DeploykitError, match="'cache' holds a state that the method changes and does not return"):
        exported(net)
    assert_gives([torch.stack([y for y, _ in stream]) for stream in recorded("returning")], net.returning)
