"""Run from the repository's root: python -m models.transducer.train"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from models.training import PADDING, train
from models.transducer.net import TransducerNet
from models.transducer.task import BLANK, Transducer

SLACK = 3  # frames
NEVER = -1e4  # a log-probability; minus infinity has no gradient


def transducer_loss(net: TransducerNet, target: Tensor, wave: Tensor) -> Tensor:
    """Sums over the alignments in which each frame gives one digit or the blank, as the recipe decodes.

    A digit may come only near its end. Left free, a small model learns to guess it from its first sound.
    """
    digits, ends = target.clamp(min=0).unbind(2)
    counts = (target[..., 0] != PADDING).sum(1)
    predictions = net.embed(pad(digits, (1, 0), value=BLANK))
    scores = net.join(net.encode(wave)[:, :, None], predictions[:, None]).log_softmax(-1)  # [batch, time, said, class]
    says = scores[:, :, :-1].take_along_dim(digits[:, None, :, None], 3)[..., 0]
    lag = torch.arange(says.shape[1])[:, None] - ends[:, None]
    says = says.where(lag.abs() <= SLACK, NEVER)
    # The log-probability of having said 0, 1, 2, ... digits so far.
    said = pad(torch.zeros(len(wave), 1), (0, digits.shape[1]), value=NEVER)
    for wait, say in zip(scores[..., BLANK].unbind(1), says.unbind(1), strict=True):
        said = torch.logaddexp(said + wait, pad(said[:, :-1] + say, (1, 0), value=NEVER))
    return -said.take_along_dim(counts[:, None], 1).mean()


if __name__ == "__main__":
    train(Transducer, transducer_loss, epochs=9, batch_size=32, rate=8e-3)
