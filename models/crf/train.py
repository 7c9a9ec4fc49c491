"""Run from the repository's root: python -m models.crf.train"""

from torch import Tensor

from models.crf.net import CrfNet
from models.crf.task import Crf
from models.training import train


def crf_loss(net: CrfNet, target: Tensor, words: Tensor) -> Tensor:
    """Minus the log of the right path's share of all paths, for each word."""
    emissions = net(words)
    right = emissions.take_along_dim(target[..., None], 2).sum((1, 2)) + net.start[target[:, 0]]
    right = right + net.transitions[target[:, :-1], target[:, 1:]].sum(1) + net.end[target[:, -1]]
    first, *rest = emissions.unbind(1)
    every = net.start + first
    for emission in rest:
        every = (every[..., None] + net.transitions).logsumexp(1) + emission
    return ((every + net.end).logsumexp(1) - right).mean() / target.shape[1]


if __name__ == "__main__":
    train(Crf, crf_loss, epochs=14, batch_size=24, rate=8e-3)
