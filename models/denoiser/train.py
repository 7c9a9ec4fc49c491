"""Run from the repository's root: python -m models.denoiser.train"""

from torch import Tensor

from models.denoiser.net import DenoiserNet
from models.denoiser.task import Denoiser
from models.training import train


def negative_snr(net: DenoiserNet, target: Tensor, wave: Tensor) -> Tensor:
    return 10 * ((net(wave) - target).square().sum(1) / target.square().sum(1)).log10().mean()


if __name__ == "__main__":
    train(Denoiser, negative_snr, epochs=8, batch_size=32, rate=8e-3)
