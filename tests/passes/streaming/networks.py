"""Streamable networks of x[batch, time, 3], as people spell them. Sequences come out with time on axis 1."""

import torch
from torch import nn
from torch.nn import functional as F

from tests.passes.graphs import Network


def lstm(inputs=3, **options):
    return nn.LSTM(inputs, 4, batch_first=True, **options)


def channels_first(function):
    """Convolutions, then an LSTM."""
    return lambda n, x: n.rnn(function(n, x.transpose(1, 2)).transpose(1, 2))[0]


def conv(size, **options):
    return nn.Conv1d(3, 3, size, **options)


def everything(n, x):
    y, (h, c) = n.rnn(x)
    return n.out(n.norm(y)).softmax(-1), h, c[-1], y[:, -1], y[:, -1:], y.mean(1), y.amax(1), y.amin(1), y.sum(1)


def after_strides(n, x):
    return everything(n, n.a(x.transpose(1, 2)).transpose(1, 2))


def learned_start(n, x):
    start = n.start.weight[:, None].expand(-1, x.shape[0], -1)
    return n.rnn(x, start)[0]


def merged_with_batch(n, x):
    y = n.rnn(x)[0]
    return n.out(y.reshape(-1, 4)).view(x.shape[0], x.shape[1], -1), y[:, x.shape[1] - 1]


def video(n, x):
    images = n.a(x.reshape(-1, 1, 3, 1).expand(-1, 2, 3, 3)).relu().flatten(1)
    return n.rnn(images.view(x.shape[0], x.shape[1], 3))[0]


def spectrogram(n, x):
    return n.rnn(n.a(F.pad(x[:, None], (0, 0, 2, 0)))[:, 0])[0]


def dual_path(n, x):
    bands = n.across(x.reshape(-1, 3, 1))[0].sum(-1)
    return n.rnn(bands.view(x.shape[0], -1, 3))[0]


def frames_and_last(n, x):
    y = n.a(x.transpose(1, 2)).transpose(1, 2)
    return y, n.rnn(y)[1][0]


def cropped_residual(n, x):
    y = n.a(x)
    return y + x[..., 2:] + x[..., -y.shape[-1] :] * x[..., : y.shape[-1]]


def running_norm(x):
    count = torch.arange(3, 3 * (x.shape[2] + 1), 3, dtype=x.dtype)
    mean, power = (y.sum(1, keepdim=True).cumsum(2) / count for y in (x, x * x))
    return (x - mean) / (power + 1).sqrt()


def u_net(n, x):
    y = n.c(n.b(skip := n.a(x)))
    return n.d(y + skip[..., : y.shape[2]])


def to_a_multiple(n, x):
    return n.b(n.a(F.pad(x, (0, -x.shape[2] % 4))))[..., : x.shape[2]] + x


def steady(function, **layers):
    return Network(channels_first(function), rnn=lstm(), **layers)


HEADS = {"norm": nn.LayerNorm(4), "out": nn.Linear(4, 2)}
# One frame out for each frame in.
STEADY = {
    "every kind of output": Network(everything, rnn=lstm(num_layers=2), **HEADS),
    "learned first state": Network(learned_start, rnn=nn.GRU(3, 4, 2, batch_first=True), start=nn.Embedding(2, 4)),
    "simple RNN": Network(lambda n, x: n.rnn(x)[0], rnn=nn.RNN(3, 4, 2, batch_first=True)),
    "merged with the batch": Network(merged_with_batch, rnn=lstm(), out=nn.Linear(4, 2)),
    "video": Network(video, a=nn.Conv2d(2, 3, 3), rnn=lstm()),
    "spectrogram": Network(spectrogram, a=nn.Conv2d(1, 1, 3, padding=(0, 1)), rnn=lstm()),
    "dual path": Network(dual_path, across=nn.GRU(1, 2, batch_first=True, bidirectional=True), rnn=lstm()),
    "left pad": steady(lambda n, x: n.a(F.pad(x, (4, 0), value=0.5)) + x, a=conv(3, dilation=2)),
    "edge pad": steady(lambda n, x: n.a(F.pad(x, (2, 0), mode="replicate")), a=conv(3)),
    "zeros in front": steady(lambda n, x: n.a(torch.cat([x.new_zeros(x.shape[0], 3, 2), x], 2)), a=conv(3)),
    "chomp": steady(lambda n, x: n.b(n.a(x)).relu()[..., :-2] + x, a=conv(3, padding=2), b=nn.BatchNorm1d(3)),
    "chomp to length": steady(lambda n, x: n.a(x)[..., : x.shape[2]], a=conv(4, padding=3, groups=3)),
    "one pad for two": steady(lambda n, x: n.b(n.a(F.pad(x, (3, 0))).tanh()), a=conv(3), b=conv(2)),
    "transposed": steady(lambda n, x: n.a(x)[..., :-4], a=nn.ConvTranspose1d(3, 3, 3, dilation=2)),
    "shift": steady(lambda n, x: x - F.pad(x, (1, 0))[..., :-1] + F.pad(x, (2, -2))),
    "max pool": steady(lambda n, x: F.max_pool1d(x, 2, 1, 1)[..., :-1]),
    "first frame in front": steady(lambda n, x: x - torch.cat([x[..., :1], x], 2)[..., :-1]),
    "cumulative sum": steady(lambda n, x: x.cumsum(2)),
    "learned cache": steady(
        lambda n, x: n.a(torch.cat([n.b.weight.expand(x.shape[0], 3, 2), x], 2)), a=conv(3), b=nn.Linear(2, 3)
    ),
    "average without its padding": steady(lambda n, x: F.avg_pool1d(x, 2, 1, 1, count_include_pad=False)[..., :-1]),
    "average pool": steady(lambda n, x: F.avg_pool1d(F.pad(x, (2, 0)), 3, 1)),
}
UNSTEADY = {
    "valid": steady(lambda n, x: n.b(n.a(x)), a=conv(3, dilation=2), b=conv(2)),
    "cropped residual": steady(cropped_residual, a=conv(3)),
    "difference": steady(lambda n, x: x[..., 1:] - x[..., :-1]),
    "causal stride": steady(lambda n, x: n.a(F.pad(x, (2, 0))), a=conv(3, stride=2)),
    "two strides": steady(lambda n, x: n.b(F.pad(n.a(x), (1, 0))), a=conv(4, stride=2), b=conv(3, stride=3)),
    "stride past the kernel": steady(lambda n, x: n.a(x), a=conv(2, stride=5)),
    "one pad for a stride": steady(lambda n, x: n.b(n.a(F.pad(x, (6, 0)))), a=conv(3, stride=2), b=conv(3)),
    "strided chomp": steady(lambda n, x: n.a(x)[..., :-1], a=conv(3, stride=2, padding=2)),
    "pad after valid": steady(lambda n, x: n.b(F.pad(n.a(x), (3, 0))), a=conv(3), b=conv(3)),
    "pools": steady(lambda n, x: F.avg_pool1d(F.max_pool1d(x, 2), 3, 2)),
    "an output that is read on": Network(frames_and_last, a=conv(3, stride=2), rnn=lstm()),
    "every third": steady(lambda n, x: x[..., 4::3]),
    "padding into a layer": steady(lambda n, x: F.pad(x, (2, 0))),
    "padding returned": Network(lambda n, x: F.pad(x, (0, 0, 2, 0))),
    "reflected in front": steady(lambda n, x: n.a(F.pad(x, (2, 0), mode="reflect")), a=conv(3)),
    "stacked frames": Network(lambda n, x: x[:, : x.shape[1] // 3 * 3].reshape(2, -1, 9)),
    "half of the rest": Network(lambda n, x: x[:, : (x.shape[1] - 1) // 2 * 2].reshape(2, (x.shape[1] - 1) // 2, 6)),
    "repeated frames": steady(lambda n, x: x.repeat_interleave(2, 2)),
    "pixel shuffle": Network(lambda n, x: F.pixel_shuffle(n.a(x[:, None]), 2)[:, 0], a=nn.Conv2d(1, 4, 1)),
    "nearest": steady(lambda n, x: n.a(F.interpolate(x, scale_factor=3)), a=conv(2)),
    "upsampled": steady(lambda n, x: n.a(x), a=nn.ConvTranspose1d(3, 3, 2, stride=2)),
    "positions": Network(lambda n, x: x + (torch.arange(x.shape[1])[:, None] / 9).sin()),
    "table of positions": Network(lambda n, x: x[:, ::2] + n.a.weight[: (x.shape[1] + 1) // 2], a=nn.Embedding(21, 3)),
    "running norm": steady(lambda n, x: running_norm(n.a(x)), a=conv(3, stride=2)),
    "less the first frame": steady(lambda n, x: n.a(x) - n.a(x)[..., :1], a=conv(3, stride=2)),
    "summaries after a stride": Network(after_strides, a=conv(3, stride=2), rnn=lstm(), **HEADS),
}


def up(size, stride, **options):
    return nn.ConvTranspose1d(3, 3, size, stride, **options)


def ends_repeated(x):
    return torch.cat([x[..., :1].repeat(1, 1, 2), x, x[..., -1:].expand(-1, -1, 2)], 2)


def spectral_mask(n, x):
    spectrum = torch.stft(x[..., 0], 8, 4, window=torch.hann_window(8), return_complex=False).transpose(1, 2)
    return spectrum * n.rnn(spectrum.square().sum(-1))[0][..., None]


# With their delays.
LOOK_AHEAD = {
    "centred": (3, steady(lambda n, x: n.b(n.a(x).relu()) + x, a=conv(5, padding=2), b=conv(3, padding=1))),
    "centred stride": (1, steady(lambda n, x: n.a(x), a=conv(3, padding=1, stride=2))),
    "reflected": (2, steady(lambda n, x: n.a(x), a=conv(5, padding=2, padding_mode="reflect"))),
    "replicated": (1, steady(lambda n, x: n.a(x), a=conv(3, padding=1, padding_mode="replicate"))),
    "ends repeated": (2, steady(lambda n, x: n.a(ends_repeated(x)), a=conv(5))),
    "spectral mask": (4, Network(spectral_mask, rnn=nn.GRU(5, 5, batch_first=True))),
    "zeros behind": (2, steady(lambda n, x: torch.cat([x[..., 2:], x.new_zeros(2, 3, 2)], 2) * x)),
    "pools": (5, steady(lambda n, x: F.avg_pool1d(F.max_pool1d(x, 2, ceil_mode=True), 3, 2, 1, ceil_mode=True))),
    "linear": (1, steady(lambda n, x: F.interpolate(x, scale_factor=2, mode="linear"))),
    "u-net": (8, steady(u_net, a=conv(4, stride=2), b=conv(4, stride=2), c=up(4, 2), d=up(4, 2))),
    "to a multiple": (3, steady(to_a_multiple, a=conv(4, stride=4), b=up(4, 4))),
    "late summaries": (1, Network(after_strides, a=conv(3, padding=1), rnn=lstm(), **HEADS)),
}
