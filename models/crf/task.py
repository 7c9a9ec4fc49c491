from collections.abc import Sequence

import numpy as np
import torch

from models.crf.net import CrfNet
from models.tagger.task import Tagger
from models.task import Example, Tensors, decoded, sequence, targets


class Crf(Tagger):
    """The tagger's task and data, with each sentence's tags chosen together."""

    name = "crf"
    net = CrfNet

    def predict(self, net: torch.nn.Module, inputs: Tensors) -> Tensors:
        with torch.inference_mode():
            first, *rest = net(torch.from_numpy(inputs["words"]))[0]
            best, sources = net.start + first, []
            for emission in rest:
                best, source = (best[:, None] + net.transitions + emission).max(0)
                sources.append(source)
            path = [int((best + net.end).argmax())]
        for source in reversed(sources):
            path.append(int(source[path[-1]]))
        return decoded(path[::-1])

    def score(self, results: Sequence[Tensors], examples: Sequence[Example]) -> float:
        return float(np.mean(np.concatenate([sequence(result) for result in results]) == targets(examples)))
