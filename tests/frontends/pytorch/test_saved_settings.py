"""The settings and values that a checkpoint holds beside its weights are used or named."""

import argparse
import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

from deploykit import DeploykitError
from tests.frontends.pytorch.training_script import X, loaded, result, save

pytestmark = pytest.mark.filterwarnings("ignore")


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
