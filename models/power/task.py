from collections.abc import Sequence

import numpy as np

from models.power.net import PowerNet
from models.task import Example, Split, Task, Tensors, read_time_series, shuffled, targets

HELD_OUT = 256


class Power(Task):
    """The next hour's demand for electricity, from the day so far.

    ItalyPowerDemand, by Keogh, Wei and others (UCR Time Series Archive): 1,096 days, each scaled to unit variance.
    """

    name = "power"
    net = PowerNet
    metric = "RMS error"
    baseline_rule = "the last hour again"

    def split(self) -> Split:
        days = shuffled([day for part in ("TRAIN", "TEST") for day, _ in read_time_series("ItalyPowerDemand", part)])
        examples = [Example({"demand": day[None, :-1]}, day[1:]) for day in days]
        return Split(examples[HELD_OUT:], examples[:HELD_OUT])

    def baseline(self, split: Split) -> float:
        return self.score([{"forecast": e.inputs["demand"]} for e in split.held_out], split.held_out)

    def score(self, results: Sequence[Tensors], examples: Sequence[Example]) -> float:
        forecasts = np.concatenate([result["forecast"].ravel() for result in results])
        return float(np.sqrt(np.mean((forecasts - targets(examples)) ** 2)))
