"""Run from the repository's root: python -m models.power.train"""

from torch import Tensor, nn

from models.power.net import PowerNet
from models.power.task import Power
from models.training import train


def squared_error(net: PowerNet, target: Tensor, demand: Tensor) -> Tensor:
    return nn.functional.mse_loss(net(demand), target)


if __name__ == "__main__":
    train(Power, squared_error, epochs=40, batch_size=32, rate=4e-3)
