"""A saved module comes back as training left it, and an untrained model is not exported by mistake."""

import argparse
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

from deploykit import DeploykitError
from deploykit.frontends.pytorch import opened
from deploykit.recipe import Recipe
from tests.frontends.pytorch.training_script import X, loaded, result, save

pytestmark = pytest.mark.filterwarnings("ignore")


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
