"""Run from the repository's root: python -m models.phonemes.train"""

import torch
from torch import Tensor, nn

from models.phonemes.net import PhonemeNet
from models.phonemes.task import END, START, Phonemes
from models.training import PADDING, train


def teacher_forced_loss(net: PhonemeNet, target: Tensor, letters: Tensor) -> Tensor:
    previous = nn.functional.pad(target, (1, 0), value=START)
    wanted = nn.functional.pad(target, (0, 1), value=PADDING)
    wanted[(wanted == PADDING) & (previous != PADDING)] = END
    memory, keys, h = net(letters)
    steps = []
    for token in previous.clamp(min=0).T:
        logits, h = net.step(token, h, memory, keys)
        steps.append(logits)
    return nn.functional.cross_entropy(torch.stack(steps, 2), wanted)


if __name__ == "__main__":
    train(Phonemes, teacher_forced_loss, epochs=4, batch_size=96, rate=8e-3)
