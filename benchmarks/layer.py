"""The PyTorch source of the single-layer workloads. Inputs are [time, 1, size], and weights are PyTorch's defaults."""

from torch import Tensor, nn


class Layer(nn.Module):
    def __init__(self, cell: str, size: int) -> None:
        super().__init__()
        self.layer = getattr(nn, cell)(size, size)

    def whole(self, x: Tensor) -> Tensor:
        return self.layer(x)[0]

    def last(self, x: Tensor) -> Tensor:
        return self.layer(x)[0][-1]

    def lstm_step(self, x: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        y, (h, c) = self.layer(x, (h, c))
        return y, h, c

    def gru_step(self, x: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        return self.layer(x, h)
