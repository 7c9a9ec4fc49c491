"""A smaller tagger under a conditional random field, which scores each pair of neighbouring tags too."""

import torch
from torch import nn

from ..tagger.net import TaggerNet


class CrfNet(TaggerNet):
    """`forward` gives the emissions. The recipe names the other scores, and the library searches for the best path."""

    def __init__(self, tags: int = 17) -> None:
        super().__init__(embedding=12, hidden=32, tags=tags)
        self.transitions = nn.Parameter(torch.zeros(tags, tags))  # [from, to]
        self.start, self.end = nn.Parameter(torch.zeros(tags)), nn.Parameter(torch.zeros(tags))
