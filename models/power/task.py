from collections.abc import Sequence

import numpy as np

from models.power.net import PowerNet
from models.task import Example, Split, Task, Tensors, targets

FILE = "EIA_Cleaned_Hourly_Electricity_Demand_Data/data/release_2020_Oct/balancing_authorities/ISNE.csv"
MIDNIGHT = 5  # in the file's hours, which are UTC
MEAN, SPREAD = 14_000, 2_500  # megawatts
HELD_OUT = 365


class Power(Task):
    """The next hour's demand for electricity in New England, from the day so far. The last year is held out.

    EIA Cleaned Hourly Electricity Demand Data, by Ruggles and Farnham (CC-BY-4.0), July 2015 to June 2020:
    github.com/truggles/EIA_Cleaned_Hourly_Electricity_Demand_Data.
    """

    name = "power"
    net = PowerNet
    metric = "RMS error"
    higher_is_better = False
    baseline_rule = "the last hour again"

    def split(self) -> Split:
        megawatts = np.loadtxt(self.data / FILE, np.float32, delimiter=",", skiprows=1, usecols=3)
        days = (megawatts[MIDNIGHT : MIDNIGHT - 24].reshape(-1, 24, 1) - MEAN) / SPREAD
        examples = [Example({"demand": day[None, :-1]}, day[1:]) for day in days]
        return Split(examples[:-HELD_OUT], examples[-HELD_OUT:])

    def samples(self) -> tuple[list[Tensors], list[Tensors]]:
        """Simulated days: each hour is the trained model's forecast, with a random error."""
        net, random = self.trained(), np.random.default_rng(0)
        days = np.float32(random.uniform(-1.7, 0.2, (96, 1, 1)))
        while days.shape[1] < 23:
            forecast = self.predict(net, {"demand": days})["forecast"][:, -1:]
            days = np.concatenate([days, np.float32(random.normal(forecast, 0.04))], 1)
        samples = [{"demand": day[None]} for day in days]
        return samples[:64], samples[64:]

    def baseline(self, split: Split) -> float:
        return self.score([{"forecast": e.inputs["demand"]} for e in split.held_out], split.held_out)

    def score(self, results: Sequence[Tensors], examples: Sequence[Example]) -> float:
        forecasts = np.concatenate([result["forecast"].ravel() for result in results])
        return float(np.sqrt(np.mean((forecasts - targets(examples)) ** 2)))
