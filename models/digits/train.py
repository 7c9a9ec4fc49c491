"""Run from the repository's root: python -m models.digits.train"""

import torch
from torch import Tensor, nn

from models.digits.net import DigitNet
from models.digits.task import BLANK, Digits
from models.training import PADDING, train


def ctc_loss(net: DigitNet, target: Tensor, mels: Tensor) -> Tensor:
    scores = net(mels).log_softmax(-1).transpose(0, 1)
    frames = torch.full([len(mels)], len(scores))
    return nn.functional.ctc_loss(scores, target.clamp(min=0), frames, (target != PADDING).sum(1), blank=BLANK)


if __name__ == "__main__":
    train(Digits, ctc_loss, epochs=10, batch_size=32, rate=6e-3)
