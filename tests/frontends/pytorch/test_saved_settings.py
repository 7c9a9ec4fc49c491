"""All that a checkpoint holds of a model is used or named, and an untrained model is not exported by mistake."""

import argparse
import json
import runpy
import sys
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

from deploykit import DeploykitError
from deploykit.frontends.pytorch import opened
from deploykit.recipe import Recipe

CODE = """\
import collections, dataclasses, enum, functools
import numpy as np, torch
from torch import nn

class Pool(enum.Enum):
    MEAN, LAST = 1, 2

@dataclasses.dataclass
class Scaler:
    shift: object = 0.0

class Net(nn.Module):
    def __init__(self, hidden=4, nonlinearity="tanh", gain=1.0, lr=0.1):
        super().__init__()
        self.rnn, self.out = nn.RNN(2, hidden, nonlinearity=nonlinearity, batch_first=True), nn.Linear(hidden, 2)
        self.gain, self.example_input_array = gain, torch.randn(1, 3, 2)

    def forward(self, x):
        return self.out(self.rnn(x)[0]) * self.gain

class Fitted(Net):
    def __init__(self):
        super().__init__()
        self.mean, self.std, self.how, self.pool, self.scaler = torch.zeros(2), None, "plain", Pool.MEAN, Scaler()
        self.act, self.last, self.device, self.extra = torch.tanh, nn.Identity(), "cpu", []
        self.cells, self.heads = [nn.GRUCell(2, 2)], {"a": nn.Sequential(nn.Linear(2, 2), nn.Tanh())}
        self.tied, self.taps = [self.out.bias], collections.deque([0.0], 2)
        self.register_buffer("offset", torch.zeros(2), persistent=False)

    def forward(self, x):
        x = (x - self.mean - torch.as_tensor(self.scaler.shift)) / (1 if self.std is None else torch.tensor(self.std))
        y = super().forward(x.to(self.device)) + self.tied[0] + self.offset + self.taps[-1]
        for layer in self.extra:
            y = layer(y)[0]
        y = self.cells[0](y.mean(1) if self.pool is Pool.MEAN else y[:, -1])
        return self.last(self.act(self.heads["a"](y))) * (-1 if self.how == "negated" else 1)

class Keeper(Net):
    hidden = None

    def forward(self, x):
        y, self.hidden = self.rnn(x, self.hidden)
        return y * self.gain

class Reservoir(nn.Module):
    def __init__(self):
        super().__init__()
        self.mixing, self.out = [np.random.default_rng().normal(size=(2, 2)).astype("f4")], nn.Linear(2, 2)

    def mixed(self, x):
        return x @ torch.from_numpy(self.mixing[0])

    def forward(self, x):
        return self.out(self.mixed(x))

class Configured(Net):
    def __init__(self, hparams):
        super().__init__(hparams.hidden, hparams.nonlinearity)

class Late(Net):
    def __init__(self):
        super().__init__()
        self.out, self.norm, self.power = nn.LazyLinear(2), nn.LazyBatchNorm1d(), 1
        self.register_buffer("table", torch.empty(0))
        self.register_buffer("shift", None)

    def get_extra_state(self):
        return {"power": self.power}

    def set_extra_state(self, state):
        self.power = state["power"]

    def forward(self, x):
        return (self.norm(super().forward(x)) + self.table.sum() + self.shift) ** self.power

class Shifted(Net):
    threshold = 0.5

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(2), persistent=False)

    def forward(self, x):
        return super().forward(x - self.mean) + self.threshold

class Hooked(Net):
    def on_load_checkpoint(self, checkpoint):
        self.gain = checkpoint["fitted"]["gain"]

class Wrapper(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x) if isinstance(self.model, Net) else x

def swish(x):
    return x * x.sigmoid()

class Sized(Net):
    def __init__(self, hidden, tied=True, squashes=True):
        super().__init__(hidden)
        self.a, self.b, self.pool = nn.Linear(2, 2), nn.Linear(2, 2), self.mean
        self.acts = [swish, functools.partial(nn.functional.leaky_relu, negative_slope=0.3)]
        self.register_buffer("shift", torch.tensor(0))
        if tied:
            self.b.weight = self.a.weight
        if squashes:
            self.squash = nn.Tanh()

    def mean(self, y):
        return y.mean(1)

    def last(self, y):
        return y[:, -1]

    def forward(self, x):
        y = self.pool(super().forward(self.b(self.a(x - self.shift))))
        return self.acts[0](self.acts[1](self.squash(y) if hasattr(self, "squash") else y))

class Packs(Net):
    turn = scaler = None

    def __getstate__(self):
        return {"_gain" if name == "gain" else name: x for name, x in vars(self).items()}

    def __setstate__(self, state):
        state["gain"] = state.pop("_gain")
        super().__setstate__(state)

    def forward(self, x):
        return (super().forward(x - torch.tensor(self.scaler.mean_)) * self.turn).imag

class Nested(Net):
    def __init__(self, time_step=1.0, **settings):
        super().__init__(**settings)
        self.module, self.time_step = Shifted(), time_step

    def forward(self, x):
        return super().forward(self.module(x)) * self.time_step

class Centre:
    def __init__(self):
        self.mean = 0.0

    def __call__(self, x):
        return x - self.mean

class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.scaler, self.order = Net(), Centre(), [0, 1]

    def forward(self, x):
        return self.net(self.scaler(x))[..., self.order]

class Annealed(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.dropout, self.epoch = Net(), 0.0, 0

    def forward(self, x):
        return self.net(x) * (1 - self.dropout) / (1 + self.epoch)

class Drops(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.net, self.dropout = Net(), nn.Dropout(dropout)

    def forward(self, x):
        return self.dropout(self.net(x))

class Optional(Wrapper):
    def __init__(self, cfg=None):
        super().__init__(Net(4, cfg.nonlinearity if cfg else "tanh"))

class LooksUp(Wrapper):
    def __init__(self, **keywords):
        super().__init__(Net(4, keywords.get("nonlinearity", "tanh")))

class HandsOn(Wrapper):
    def __init__(self, **keywords):
        super().__init__(Net(**keywords))

def with_statistics():
    net, saved = Shifted(), torch.load("w.pt")
    net.load_state_dict(saved["model"])
    net.mean = saved["stats"]["mean"]
    return net

def default():
    return Net()

def prepared():
    net = Net()
    net.out.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86")
    return torch.ao.quantization.prepare_qat(net)

def normalised(spelling):
    net = Net()
    getattr(nn.utils, spelling, nn.utils).weight_norm(net.out)
    return net

def from_gpu():
    torch.cuda.set_device(0)
    torch.set_default_device("cuda")
    net = Net().to(torch.cuda.current_device())
    net.load_state_dict(torch.load("w.pt", map_location="cuda"))
    return net

def spectral():
    net = Net()
    nn.utils.parametrizations.spectral_norm(net.out)
    return net

def trained():
    net = Net()
    net.load_state_dict(torch.load("w.pt"))
    return net

instance = Net()
"""
X = torch.randn(1, 3, 2, generator=torch.Generator().manual_seed(0))
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def code(tmp_path, monkeypatch):
    """The training script, which is `__main__` to a pickle."""
    monkeypatch.chdir(tmp_path)
    Path("net.py").write_text(CODE)
    torch.manual_seed(1)
    vars(module := ModuleType("__main__")).update(runpy.run_path("net.py", run_name="__main__"))
    return module


def save(code, saved, **options):
    with patch.dict(sys.modules, __main__=code):
        torch.save(saved, "w.pt", **options)


@contextmanager
def loaded(name, weights="w.pt", **keys):
    with opened(Recipe(model=f"net.py:{name}", weights=weights, **keys)) as network:
        yield network


def result(name, **keys):
    with loaded(name, **keys) as network:
        return network.module(X)


@pytest.mark.parametrize("options", [{}, {"pickle_protocol": 5}, {"_use_new_zipfile_serialization": False}])
def test_a_whole_module_has_all_its_attributes_back(code, options):
    net = code.Fitted()
    net.mean, net.std, net.how, net.pool = torch.randn(2), np.float32([2, 3]), "negated", code.Pool.LAST
    net.scaler.shift, net.gain, net.act, net.last = np.float32(0.5), 3.0, nn.functional.softplus, nn.LeakyReLU(0.3)
    net.rnn.nonlinearity, net.rnn.mode, net.heads["a"][1] = "relu", "RNN_RELU", nn.Sigmoid()
    net.extra, net.offset = [nn.LSTM(2, 1, batch_first=True, bidirectional=True)], X[0, 0]
    net.taps.append(0.25)
    net.optimizer = torch.optim.Adam(net.parameters())
    expected, net.device = net.eval()(X), "cuda:0"
    save(code, {"model": net, "epoch": 3}, **options)
    assert_close(result("Fitted"), expected)


def test_a_whole_module_exports_with_its_fitted_values(code, export):
    net = code.Fitted()
    net.mean, net.act, net.log = torch.randn(2), torch.sigmoid, argparse.ArgumentTypeError("unused")
    save(code, net)
    graph = export("net.py:Fitted", weights="w.pt", shape={"x": [1, "T", 2]})
    assert_close(torch.tensor(graph.run({"x": X})["output"]), net(X))
    assert "mean" in graph.result.notes[0]


@pytest.mark.parametrize("args", [{}, {"hidden": 6}])
def test_a_whole_module_is_as_it_was_saved_whatever_the_constructor_makes(code, args):
    net = code.Sized(6, tied=bool(args), squashes=False)
    net.pool, net.shift = net.last, torch.tensor(1.7)
    net.out = net.out if args else nn.Sequential(net.out, nn.Linear(2, 5))
    save(code, {"model": net, "state_dict": net.state_dict()})
    assert_close(result("Sized", args=args), net(X))


def test_a_state_dict_is_not_cut_or_tied_to_fit(code):
    (net := code.Sized(4, tied=False)).shift = torch.tensor(1.7)
    save(code, net.state_dict())
    assert_close(result("Sized", args=[4, False]), net(X))
    with pytest.raises(DeploykitError, match=r"Tied only in the class: a\.weight and b\.weight"):
        result("Sized", args=[4])


def test_objects_of_the_training_scripts_own_give_their_attributes(code):
    code.Fit, code.Trainer = (type(name, (), {"__module__": "__main__"}) for name in ("Fit", "Trainer"))
    net, trainer = code.Packs(gain=3.0), code.Trainer()
    net.turn, net.scaler, trainer.net = torch.randn(2, dtype=torch.cfloat).conj(), code.Fit(), net
    net.scaler.mean_ = np.float32([1, 2])
    save(code, trainer)
    code.Fit.__qualname__ = "Gone"
    assert_close(result("Packs"), net(X))


def test_a_layer_that_alone_is_in_training_mode_is_refused(code):
    (net := code.Fitted().eval()).last = nn.Dropout(0.5)
    save(code, net)
    with pytest.raises(DeploykitError, match="its layer `last` is in training mode"):
        result("Fitted")
    save(code, net.eval())
    assert_close(result("Fitted"), net(X))


def test_a_live_module_is_copied_with_what_training_left_and_gets_its_mode_back(code):
    class Merging(code.Net):
        def train(self, mode=True):
            self.is_merged = not mode
            return super().train(mode)

    with opened(Recipe(model="live"), net := Merging()):
        assert net.is_merged
    assert net.training and not net.is_merged
    nn.utils.weight_norm(net.out)
    expected, net.gain = net(X), torch.ones(2).half()
    with opened(Recipe(model="live"), net.half()) as network:
        assert network.module.gain.dtype == torch.float32
        assert_close(network.module(X), expected, atol=0.01, rtol=0)


class Touch:
    def __reduce__(self):
        return open, ("touched", "w")


@pytest.mark.parametrize("value", [Touch(), torch.save, print])
def test_what_only_code_could_make_is_refused_where_it_is_used(code, value):
    net = code.Fitted()
    net.act = value
    save(code, net)
    with pytest.raises(DeploykitError, match=r"as `act`\. The model uses it"):
        result("Fitted")
    assert not Path("touched").exists()


def doubling(module, arguments, output):
    return 2 * output


def test_a_hook_that_the_class_lacks_is_refused(code):
    (net := code.Net()).out.register_forward_hook(doubling)
    save(code, net)
    with pytest.raises(DeploykitError, match="hook doubling on out"):
        result("Net")


def test_the_state_of_the_last_training_batch_is_dropped(code, export):
    (net := code.Keeper(gain=2.0))(torch.randn(7, 3, 2))
    save(code, net)
    with loaded("Keeper") as network:
        assert network.module.hidden.shape == (1, 7, 4)
    graph = export("net.py:Keeper", weights="w.pt", shape={"x": [1, 3, 2]})
    assert "hidden" in graph.result.state and any("saved hidden did not fit" in note for note in graph.result.notes)


SETTINGS = {"hidden": 5, "nonlinearity": "relu", "gain": np.float64(2), "lr": 0.5}
CHECKPOINTS = {
    "Lightning": ("Net", {"hyper_parameters": SETTINGS | {"folder": Path("logs")}, "hparams_name": "kwargs"}),
    "one argument": ("Configured", {"hyper_parameters": SETTINGS | {"gain": 1.0}, "hparams_name": "hparams"}),
    "a namespace": ("Net", {"args": argparse.Namespace(**SETTINGS, epochs=3)}),
    "beside the weights": ("Net", SETTINGS),
    "another name": ("Net", {"hyperparams": SETTINGS, "metrics": {"gain": 7}}),
    "as a dict": ("Net", {"config_dict": SETTINGS}),
    "for the constructor": ("Net", {"constructor_args": SETTINGS}),
    "as JSON": ("Net", {"train_config": json.dumps(SETTINGS)}),
    "by position": ("Net", {"args": (5, "relu"), "kwargs": {"gain": 2}}),
    "under another name than the argument's": ("Configured", {"config": SETTINGS | {"gain": 1.0}}),
    "nested": ("Net", {"cfg": {"gain": 7, "model": {"init_args": SETTINGS}, "optim": {"gain": 8}}}),
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_the_constructor_gets_the_checkpoints_settings(code, kind):
    name, settings = CHECKPOINTS[kind]
    net = code.Net(5, "relu", 2 if name == "Net" else 1)
    save(code, {"state_dict": net.state_dict(), **settings})
    assert_close(result(name), net(X))


def test_settings_for_a_base_class_and_a_layer_with_the_name_of_a_wrapper(code):
    net = code.Nested(0.1, nonlinearity="relu")
    save(code, {"model": nn.DataParallel(net).state_dict(), "time_step": 0.1, "cfg": {"nonlinearity": "relu"}})
    assert_close(result("Nested"), net(X))


def test_settings_in_the_metadata_of_safetensors(code):
    net = code.Net(5, "relu", 2)
    safetensors.torch.save_model(net, "w.safetensors", {name: str(x) for name, x in SETTINGS.items()})
    assert_close(result("Net", weights="w.safetensors"), net(X))


def test_settings_in_a_class_of_the_training_scripts_own(code):
    code.Options = type("Options", (), {"__module__": "__main__"})
    vars(options := code.Options()).update(SETTINGS)
    save(code, ((net := code.Net(5, "relu", 2)).state_dict(), options, {"base_lrs": [0.1], "gain": 7}))
    assert_close(result("Net"), net(X))


@pytest.mark.parametrize("name", ["Wrapper", "Net"])
def test_a_module_among_lightnings_arguments_gives_its_settings_and_not_its_weights(code, name):
    net, untrained = code.Wrapper(code.Net(4, "relu", 2)), code.Net(4, "relu", 2)
    save(code, {"state_dict": net.state_dict(), "hyper_parameters": {"model": untrained}})
    assert_close(result(name), net(X))


def test_values_beside_the_weights_reach_their_attributes(code):
    net = code.Net(gain=torch.tensor([2.0, 3.0]))
    save(code, {"state_dict": net.state_dict(), "gain": net.gain})
    assert_close(result("default"), net(X))
    save(code, {"state_dict": net.state_dict(), "fitted": {"gain": net.gain}})
    assert_close(result("Hooked"), net(X))
    net = code.Shifted()
    net.mean, net.threshold = torch.tensor([1.0, 2.0]), 0.7
    others = {"ema": {"shadow": list(net.parameters())}, "optimizer": {"state": [X]}}
    save(code, {"model": net.state_dict(), "mean": np.float64([1, 2]), "threshold": 0.7, **others})
    with loaded("Shifted") as network:
        assert_close(network.module(X), net(X))
        assert "also holds ema, which" in network.notes[-1]


def test_values_among_the_weights_reach_their_attributes(code):
    net = code.Shifted()
    net.mean, net.threshold = torch.tensor([1.0, 2.0]), 0.7
    save(code, net.state_dict() | {"mean": net.mean, "threshold": 0.7, "out.total_ops": torch.zeros(1)})
    assert_close(result("Shifted"), net(X))
    torch.jit.script(net := code.Net(gain=2.0)).save("w.pt")
    assert_close(result("Net"), net(X))


def test_a_value_that_only_has_an_attributes_name_is_refused(code):
    (net := code.Shifted()).mean = torch.tensor([1.0, 2.0])
    others = {"training": [{"base_lrs": [0.1], "threshold": 0.1}], "cfg": {"augment": {"threshold": 0.2}}}
    save(code, {"model": net.state_dict(), **others, "stats": {"threshold": 0.5, "mean": net.mean}})
    with pytest.raises(DeploykitError, match=r"holds `stats\.mean`, and this Shifted has another value as `mean`"):
        result("Shifted")
    assert_close(result("with_statistics", weights=None), net(X))


@pytest.mark.parametrize("form", [dict, lambda named: {"decay": 0.9, "shadow_params": [x for _, x in named]}])
def test_an_average_of_the_parameters_alone_is_a_choice(code, form):
    raw, average = code.Sized(4), code.Sized(4)
    raw.shift = average.shift = torch.tensor(2)
    save(code, {"model": raw.state_dict(), "ema": form(average.named_parameters())})
    with pytest.raises(DeploykitError, match='Set weights_key to "model" or "ema"'):
        result("Sized", args=[4])
    assert_close(result("Sized", args=[4], weights_key="model"), raw(X))
    assert_close(result("Sized", args=[4], weights_key="ema"), average(X))


def test_a_state_dict_for_each_part(code):
    net = code.Net()
    parts = {"rnn_state_dict": net.rnn.state_dict(), "out": net.out.state_dict()}
    save(code, parts | {"optimizer_state_dict": {"state": [X]}})
    assert_close(result("Net"), net(X))


def test_args_overrule_the_checkpoint_and_a_setting_that_nothing_takes_is_refused(code):
    net = code.Net(4, "relu", 3)
    save(code, {"state_dict": net.state_dict(), "hyper_parameters": {"nonlinearity": "relu", "gain": 2, "lr": 1}})
    assert_close(result("Net", args={"gain": 3}), net(X))
    with pytest.raises(DeploykitError, match="trained with nonlinearity = 'relu', but this Net has 'tanh'"):
        result("default")


@pytest.mark.parametrize("whole", [False, True])
def test_pruned_and_normalised_weights(code, whole):
    net = code.Net()
    prune.l1_unstructured(net.rnn, "weight_hh_l0", 0.5)
    nn.utils.weight_norm(net.out).weight_g.data *= 2
    expected = net(X)
    save(code, net if whole else net.state_dict())
    assert_close(result("Net"), expected)


@pytest.mark.parametrize("norm", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_either_spelling_of_weight_norm_loads_into_any_form(code, norm):
    for weight in norm((net := code.Net()).out).parameters():
        weight.data *= 2
    save(code, net.state_dict())
    for name, args in (("Net", []), ("normalised", ["hook"]), ("normalised", ["parametrizations"])):
        assert_close(result(name, args=args), net(X))


def test_a_hooks_weight_is_that_after_the_last_step_of_training(code):
    (net := code.Fitted()).extra = [nn.utils.weight_norm(nn.Linear(2, 2))]
    net.extra[0].weight_g.data *= 2
    save(code, net)
    with loaded("Fitted") as network:
        assert_close(network.module.extra[0](X), net.extra[0](X))


def test_another_parametrization_needs_the_function_that_applies_it(code):
    save(code, (net := code.spectral()).state_dict())
    with pytest.raises(DeploykitError, match="makes the model and parametrizes it"):
        result("Net")
    assert_close(result("spectral"), net.eval()(X))


def test_tensors_that_got_their_shapes_from_the_data(code):
    net = code.Late()
    net.table, net.shift, net.power = torch.randn(5), torch.randn(2), 2
    net(torch.randn(4, 3, 2))
    save(code, net.state_dict())
    assert_close(result("Late"), net.eval()(X))


def test_quantization_aware_training_keeps_its_ranges(code):
    (net := code.prepared())(torch.randn(9, 3, 2))
    save(code, net.state_dict())
    net.apply(torch.ao.quantization.disable_observer)
    assert_close(result("prepared"), net(X), rtol=0, atol=0)
    with pytest.raises(DeploykitError, match="calls prepare_qat"):
        result("Net")


@pytest.mark.parametrize("name", ["Net", "default", "instance", "Late"])
def test_an_untrained_model_is_exported_only_on_purpose(code, name):
    with pytest.raises(DeploykitError, match=r"is untrained.*`weights = false`"), loaded(name, None):
        pass
    with loaded(name, False) as network:
        assert network.module.rnn.hidden_size == 4


def test_a_function_that_loads_its_weights_needs_none(code):
    save(code, (net := code.Net()).state_dict())
    assert_close(result("trained", weights=None), net(X))
    assert_close(result("from_gpu", weights=None), net(X))


def test_random_values_that_a_state_dict_lacks_are_refused(code):
    save(code, (net := code.Reservoir()).state_dict())
    with pytest.raises(DeploykitError, match=r"other values for mixing_0 .* torch\.save\(model\)"):
        result("Reservoir")
    save(code, net)
    assert_close(result("Reservoir"), net(X))


@pytest.mark.parametrize(
    "settings",
    [
        {"info": {"nonlinearity": np.str_("relu")}},
        {"opt": {"rnn": {"nonlinearity": "relu"}}},
        {"CFG": {"NONLINEARITY": "relu"}},
    ],
)
def test_a_value_that_only_has_an_arguments_name_is_asked_for(code, settings):
    net, others = code.Net(4, "relu"), {"scheduler": {"gain": 7}, "words": dict.fromkeys(["gain", *range(99)], 7)}
    save(code, {"model": net.state_dict(), "sizes": {"hidden": 4, "lr": 7}} | settings | others)
    with pytest.raises(DeploykitError, match="= 'relu', and the default of `nonlinearity` is 'tanh'"):
        result("Net")
    assert_close(result("Net", args={"nonlinearity": "relu"}), net(X))
    assert_close(result("Net", args=[4, "relu"]), net(X))


@pytest.mark.parametrize(
    ("beside", "same", "other"),
    [
        (lambda x: {"scaler": {"mean": x}}, torch.zeros(1), torch.ones(1)),
        (lambda x: {"scaler_mean": x}, torch.zeros(1), torch.ones(1)),
        (lambda x: {"fitted": {"order": x}}, [0, 1], [1, 0]),
        (lambda x: {"config": {"gain": x}}, 1, 2),
    ],
)
def test_a_value_of_a_part_is_not_left_behind(code, beside, same, other):
    save(code, {"model": (net := code.Centred()).state_dict(), **beside(same)})
    assert_close(result("Centred"), net(X))
    save(code, {"model": net.state_dict(), **beside(other)})
    with pytest.raises(DeploykitError, match=r"this Centred has (another value|1\.0)"):
        result("Centred")


@pytest.mark.parametrize(
    ("name", "table"), [("Optional", "config"), ("LooksUp", "config"), ("HandsOn", "model_kwargs")]
)
def test_settings_reach_a_constructor_that_does_not_list_them(code, name, table):
    net = code.Wrapper(code.Net(4, "relu"))
    save(code, {"state_dict": net.state_dict(), table: {"nonlinearity": "relu"}})
    assert_close(result(name), net(X))
    net = code.Wrapper(code.Net())
    save(code, {"state_dict": net.state_dict(), "config": {"folder": "runs"}})
    assert_close(result(name), net(X))


@pytest.mark.parametrize("wrapped", [lambda x: x, nn.DataParallel])
def test_parts_that_were_each_saved_whole_have_their_attributes_back(code, wrapped):
    (net := code.Centred()).net = code.Net(4, "relu", 2)
    save(code, {"net": wrapped(net.net), "epoch": 3})
    assert_close(result("Centred"), net(X))


@pytest.mark.parametrize("beside", [{"epoch": 7}, {"config": {"dropout": 0.3}}, {"cfg": {"rnn": {"dropout": 0.3}}}])
def test_a_setting_of_training_counts_only_where_the_method_reads_it(code, beside):
    save(code, {"model": (net := code.Drops().eval()).state_dict(), **beside})
    assert_close(result("Drops"), net(X))
    if "cfg" not in beside:
        with pytest.raises(DeploykitError, match=r"this Annealed has (another value as `epoch`|0\.0)"):
            result("Annealed")


def test_a_setting_that_keywords_would_hand_on_is_asked_for(code):
    net = code.HandsOn(nonlinearity="relu")
    save(code, {"state_dict": net.state_dict(), "config": {"nonlinearity": "relu", "folder": "runs"}})
    with pytest.raises(DeploykitError, match="the default of `nonlinearity` is 'tanh'"):
        result("HandsOn")
    assert_close(result("HandsOn", args={"nonlinearity": "relu"}), net(X))


@pytest.mark.parametrize("saved", [lambda net: net, lambda net: {"model": net.state_dict(), "scaler": net.scaler}])
def test_a_fitted_object_that_is_called_has_its_values_back(code, saved):
    (net := code.Centred()).scaler.mean = X.mean()
    save(code, saved(net))
    assert_close(result("Centred"), net(X))
