from torch import nn


class Net(nn.Module):
    """Tells a slow wave from a fast one."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(input_size=1, hidden_size=64, batch_first=True)
        self.classify = nn.Linear(64, 2)

    def forward(self, x):  # [batch, time, 1] -> [batch, 2]
        frames, _ = self.lstm(x)
        return self.classify(frames[:, -1])
