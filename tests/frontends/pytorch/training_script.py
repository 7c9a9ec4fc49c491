"""The models of a training script, and how the tests save and load them."""

import sys
from contextlib import contextmanager
from unittest.mock import patch

import torch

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
