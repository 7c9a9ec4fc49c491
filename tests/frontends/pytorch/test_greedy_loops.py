"""A transducer's greedy search: an inner loop adds up to a few tokens for each frame."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.frontends.pytorch.test_values import names
from tests.random_modules.checking import capture

pytestmark = pytest.mark.slow


def token(frame, emitted):
    """Never blank, if the frame's first value is far below the others."""
    return (frame + torch.arange(4) * (1 - emitted) / 2).argmax().item()


class Searches(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.predictor = nn.Embedding(4, 4), nn.LSTM(4, 4)

    def with_a_break(self, x):
        tokens = []
        for frame in x[0]:
            emitted = 0
            while emitted < 5:
                if (best := token(frame, emitted)) == 0:
                    break
                tokens.append(best)
                emitted += 1
        return torch.tensor(tokens, dtype=torch.long)

    def with_the_test_in_the_middle(self, x):
        tokens = [1]
        for frame in x[0]:
            emitted = 0
            while True:
                best = token(frame, emitted)
                if best == 0 or emitted >= 3:
                    break
                tokens.append(best)
                emitted += 1
        return torch.tensor(tokens)

    def with_a_flag_and_a_predictor(self, x):
        tokens, last, state = [], None, None
        for frame in x[0]:
            emitted, is_blank = 0, False
            while not is_blank and emitted < 2:
                label = torch.zeros(1, 1, 4) if last is None else self.embedding(torch.full([1, 1], last))
                predicted, following = self.predictor(label, state)
                if (best := token(frame + predicted[0, 0], emitted)) == 0:
                    is_blank = True
                else:
                    tokens.append(best)
                    last, state = best, following
                emitted += 1
        return torch.tensor(tokens, dtype=torch.long)


@pytest.mark.parametrize("name", names(Searches))
def test_from_no_tokens_to_the_most(name):
    torch.manual_seed(0)
    run = capture(method := getattr(Searches(), name), {"x": [1, "T", 4]})
    for length, blank in [(1, 0), (9, 0), (40, 1), (7, 99), (1, -99), (7, -99)]:
        x = np.float32(np.random.default_rng(length).normal(size=(1, length, 4)) + np.array([blank, 0, 0, 0]))
        assert run([{"x": x}])[0]["output"].tolist() == method(torch.from_numpy(x)).tolist()
