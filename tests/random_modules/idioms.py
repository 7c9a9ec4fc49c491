"""The kinds of variable that streaming code keeps, with the usual ways to change, test and read each."""

from dataclasses import dataclass

HEADER = """\
import enum
import math
from collections import deque, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn


class Phase(enum.Enum):
    IDLE = 0
    RISING = 1
    HELD = 2


@dataclass
class Pair:
    a: torch.Tensor
    n: int


class Timeout:
    def __init__(self, frames):
        self.frames = self.left = frames

    def restart(self):
        self.left = self.frames

    def tick(self):
        if self.left > 0:
            self.left -= 1
        return self.left

    @property
    def expired(self):
        return self.left <= 0

    def __bool__(self):
        return not self.expired


Span = namedtuple("Span", "frames total")
"""
ZEROS = "torch.zeros(1, 4)"


@dataclass(frozen=True)
class Kind:
    """Python text, in which V is the variable, N its own small number, K any, and @ a tensor."""

    firsts: tuple[str, ...]
    updates: tuple[str, ...]
    tests: tuple[str, ...]
    reads: tuple[str, ...]  # statements that bring it into y


KINDS = {
    "tensor": Kind(
        (ZEROS, "torch.full((1, 4), 0.5)"),
        (
            "V = self.gru(@, V)",
            "V = 0.9 * V + 0.1 * @",
            f"V = {ZEROS}",
            "V = @.clone()",
            "V = torch.max(V * 0.8, @)",
            "V = y",
        ),
        ("V.abs().max() > 0.31",),
        ("y = y + 0.5 * V", "y = torch.tanh(self.fc(V)) * y"),
    ),
    "written": Kind(
        (ZEROS,),
        ("V.mul_(0.5).add_(@)", "V[:, K % 4] = x[:, 0]", "V.zero_()", "V += 0.1 * @", "V.copy_(@)", f"V = {ZEROS}"),
        ("V.sum() > 0.23",),
        ("y = y + 0.1 * V",),
    ),
    "optional": Kind(
        ("None",),
        (
            "V = None",
            "V = self.gru(@, V)",
            "V = @ if V is None else 0.5 * (V + @)",
            f"if V is None:\n    V = {ZEROS}\nV = torch.tanh(V + @)",
            "if V is None:\n    V = x",
        ),
        ("V is None", "V is not None", "V is not None and V.sum() > 0.17"),
        ("if V is not None:\n    y = y - V", "y = y + (x if V is None else V)", "y = self.gru(y, V)"),
    ),
    "pair": Kind(
        ("None", f"({ZEROS}, {ZEROS})"),
        ("V = self.lstm(@, V)", "V = self.lstm(@, V)", "V = None", "if V:\n    V = tuple(s * 0.5 for s in V)"),
        ("V is None",),
        ("if V is not None:\n    hh, cc = V\n    y = y + hh * cc", "y = y + self.lstm(y, V)[0]"),
    ),
    "counter": Kind(
        ("0", "N"),
        (
            "V += 1",
            "V = N",
            "V = 0",
            "V = max(V - 1, 0)",
            "V = (V + 1) % N",
            "if V > 0:\n    V -= 1",
            "V = min(V + 2, 3 * N)",
            "V += int(x[0, 0] > 0)",
            "V += x[0, 1].item() > 0",
            "V -= 1",
        ),
        ("V > 0", "V % N == 0", "V >= N", "V == K", "not V", "V in (1, 3)", "1 < V <= N + 2"),
        ("y = y * (1 + V % 3)", "y = y / (abs(V) + 1)", "y = y + [0.1, 0.2, -0.3][V % 3]", "y = self.heads[V % 2](y)"),
    ),
    "timer": Kind(
        ("0.0", "0", "1.0"),
        (
            "V += 0.1",
            "V += 0.01\nV += 0.02",
            "V = 0.0",
            "V *= 0.9",
            "V = 0.8 * V + 0.2 * x.abs().mean().item()",
            "V = max(V - 0.25, float(x.abs().max()))",
            "V = (V + 0.3) % 1.0",
        ),
        ("V >= 1.0", "V > 0.3", "V < 0.05"),
        ("y = y * (1 - min(V, 0.5))", "y = y + math.sin(V)"),
    ),
    "flag": Kind(
        ("False", "True"),
        ("V = True", "V = False", "V = not V", "V = bool(x.sum() > 0)", "V = V or x.abs().max().item() > 4"),
        ("V", "not V", "V is True"),
        ("y = -y if V else y", "y = y * float(V) + x"),
    ),
    "mode": Kind(
        ('"idle"', "None"),
        ('V = "idle"', 'V = "loud"', 'V = "quiet"', 'V = "loud" if V == "quiet" else "quiet"', "V = None"),
        ('V == "loud"', 'V != "idle"', 'V in ("loud", "quiet")', "V is None"),
        ('y = y * {"idle": 1.0, "loud": 0.5, "quiet": 2.0, None: -1.0}[V]', 'y = y + len(V or "")'),
    ),
    "phase": Kind(
        ("Phase.IDLE",),
        (
            "V = Phase.RISING",
            "V = Phase.IDLE",
            "match V:\n    case Phase.IDLE:\n        V = Phase.RISING\n    case Phase.RISING:\n        V = Phase.HELD",
        ),
        ("V is Phase.HELD", "V == Phase.IDLE"),
        ("y = y + V.value",),
    ),
    "deque": Kind(
        ("deque(maxlen=N)", f"deque([{ZEROS}] * N, maxlen=N)"),
        ("V.append(@)", "V.append(@)", "V.append(@)", "V.clear()", "if V:\n    V.popleft()"),
        ("len(V) == N", "V", "len(V) > 1"),
        (
            "if V:\n    y = y + torch.stack(list(V)).mean(0)",
            "if len(V) == N:\n    y = y + torch.cat(tuple(V)).sum(0) * 0.1",
            "if len(V) > 1:\n    y = y + V[-1] - V[0]",
            "for old in V:\n    y = 0.7 * y + 0.3 * old",
            "y = y + sum(V) / max(len(V), 1)",
        ),
    ),
    "list": Kind(
        ("[]",),
        (
            "V.append(@)\nif len(V) > N:\n    V.pop(0)",
            "V = (V + [@])[-N:]",
            "V.append(@)\nif len(V) >= N:\n    y = y + torch.stack(V).amax(0)\n    V = []",
            "V.insert(0, @)\ndel V[N:]",
            "V.append(@)\nwhile len(V) > N:\n    del V[0]",
            "V = []",
        ),
        ("len(V) >= 2", "not V"),
        ("if V:\n    y = y + torch.cat(V).mean(0)", "if V:\n    y = y * 0.5 + V[-1]", "y = y + 0.1 * len(V)"),
    ),
    "levels": Kind(
        ("deque(maxlen=N)",),
        ("V.append(x.abs().mean().item())", "V.append(float(x[0, 0]))"),
        ("V and max(V) > 0.77", "sum(V) > 1.13", "any(level > 1.5 for level in V)"),
        ("if V:\n    y = y + sum(V) / len(V)", "y = y + len([level for level in V if level > 0.4])"),
    ),
    "frames": Kind(
        ("torch.zeros(0, 4)", "torch.zeros(N, 4)"),
        ("V = torch.cat([V, @])[-N:]", "V = torch.cat([V, @])\nif V.size(0) > N:\n    V = V[1:]", "V = V[:0]"),
        ("len(V) == N", "V.shape[0] > 1"),
        ("y = y + V.sum(0) * 0.2", "if len(V):\n    y = y + self.rnn(V)[0][-1]"),
    ),
    "block": Kind(
        ("SimpleNamespace(frames=[], calls=0)",),
        (
            "V.frames.append(@)\nV.calls += 1\nif V.calls % N == 0:\n    V.frames = []",
            "V.frames, V.calls = [], 0",
        ),
        ("len(V.frames) > 1", "V.calls > K"),
        ("y = y + 0.1 * sum(V.frames)",),
    ),
    "shift": Kind(
        ("[0.0] * 10",),
        ("V = V[1:] + [float(x[0, 0])]", "V.pop()\nV.insert(0, x.mean().item())", "V = [0.0] * 10"),
        ("V[0] > V[-1]",),
        ("y = y + 0.1 * sum(V)", "y = y + V[K]"),
    ),
    "history": Kind(
        ("torch.zeros(N, 4)",),
        ("V = torch.cat([V, @])",),
        ("len(V) % 3 == 0", "V[-1].sum() > 0.19"),
        ("y = y + V[-2:].mean(0)",),
    ),
    "record": Kind(
        (f"Pair({ZEROS}, 0)",),
        ("V = Pair(@, V.n + 1)", "V.n += 1", "V.a = 0.5 * V.a + @", f"V = Pair({ZEROS}, 0)"),
        ("V.n % N == 1",),
        ("y = y + V.a / (V.n + 1)",),
    ),
    "cache": Kind(
        ("{}",),
        ('V["h"] = self.gru(@, V.get("h"))', 'V.pop("h", None)', 'V["n"] = V.get("n", 0) + 1'),
        ('"h" in V', 'V.get("n", 0) > N'),
        ('y = y + V.get("h", x)',),
    ),
    "gate": Kind(
        ("torch.tensor(False)", "torch.zeros(1, 1, dtype=torch.bool)"),
        ("V = V | (x.abs().max() > 2.1)", "V = ~V", "V = V & (x.sum() > 0)", "V.fill_(True)", "V.zero_()"),
        ("V", "not V.any()"),
        ("y = torch.where(V, y, -y)", "y = y + V.float()"),
    ),
    "steps": Kind(
        ("torch.tensor(0)", "torch.zeros(1, dtype=torch.long)"),
        ("V += 1", "V = (V + 1) % N", "V.fill_(N)", "V = (V - 1).clamp(min=0)", "V[...] = 0", "V += x[0, 0] > 0"),
        ("V > 0", "V % N == 0", "int(V) == K", "V.item() < N"),
        ("y = y / (V + 1)", "y = y * 0.9 ** int(V)", "y = y + x[:, V % 4]"),
    ),
    "peak": Kind(
        ('float("-inf")', "-1.0", "0"),
        (
            "V = max(V, x.max().item())",
            'V = float("-inf")',
            "V -= 0.125",
            "if (top := x.max().item()) > V:\n    V = top",
        ),
        ("V > 1.3", "math.isinf(V)", "x.max() > V"),
        ("y = y + max(V, -1)", "y = y * math.exp(min(V, 1))"),
    ),
    "floor": Kind(
        ("None",),
        ("V = None", "V = x.std().item() if V is None else 0.75 * V + 0.25 * x.std().item()", "V = V or 0.5", "V = K"),
        ("V is None", "V", "V is not None and V > 0.61"),
        ("y = y / (1 + (V or 0))", "if V is not None:\n    y = y.clamp(max=V)"),
    ),
    "label": Kind(
        ("-1", "None", "0"),
        ("V = int(y.argmax())", "V = x.argmin().item()", "V = None", "V = K % 4"),
        ("V == int(x.argmax())", "V != 2", "V in {0, 3}", "V is None"),
        ("if V is not None:\n    y = y + x[0, V]", "y = y + (V == 1)"),
    ),
    "votes": Kind(
        ("deque(maxlen=N)", "deque([False] * N, maxlen=N)"),
        ("V.append(bool(x.sum() > 0))", "V.append(x.abs().max().item() > 1)", "V.appendleft(True)", "V.clear()"),
        ("all(V)", "any(V)", "sum(V) > len(V) // 2", "V.count(True) >= 2", "True in V", "len(V) == V.maxlen"),
        ("y = y + sum(V) / N", "if V and V[-1]:\n    y = y * 2"),
    ),
    "span": Kind(
        ("(0, 0.0)", "Span(0, 0.0)"),
        ("V = (V[0] + 1, V[1] + 0.5)", "V = Span(0, V[1])", "n, total = V\nV = Span(n + 1, total + float(x[0, 0]))"),
        ("V[0] >= N", "V[1] > 1.2", "V == (0, 0)"),
        ("y = y + V[1] / max(V[0], 1)",),
    ),
    "tally": Kind(
        ("[0, 0]", "{0: 0, 1: 0}", "np.zeros(2, np.int64)"),
        ("V[0] += 1", "V[int(x[0, 0] > 0)] += 1", "V[0], V[1] = V[1], V[0]", "V[1] = 0"),
        ("V[0] > V[1]", "V[0] + V[1] >= N"),
        ("y = y + float(V[0] - V[1]) % 3",),
    ),
    "layers": Kind(
        ("[None, None]", f"[{ZEROS}, {ZEROS}]", f"[{ZEROS}] * 2"),
        (
            "for k in range(2):\n    V[k] = y = self.gru(y, V[k])",
            "V = [self.gru(@, h) for h in V]",
            "V = [None] * 2",
            "V[1] = V[0]",
            "V.reverse()",
        ),
        ("V[0] is None", "any(h is None for h in V)"),
        ("y = self.gru(y, V[-1])", "y = y + sum(h for h in V if h is not None)"),
    ),
    "delay": Kind(
        ("torch.zeros(N, 4)",),
        (
            "V = V.roll(1, 0)\nV[0] = @[0]",
            "V[:-1] = V[1:].clone()\nV[-1] = @[0]",
            "V[int(x.argmax()) % N] += @[0]",
            "row = V[0]\nrow *= 0.5",
            "V[V > 0.9] = 0",
        ),
        ("V[0].sum() > V[-1].sum() + 0.11",),
        ("y = y + V.mean(0)", "y = y + V[-1]"),
    ),
    "phasor": Kind(
        ("torch.ones(1, 4, dtype=torch.cfloat)",),
        ("V = V * (0.6 + 0.7j) + @", "V *= 0.9j", "V = torch.polar(@.abs(), y)", "V = V.conj() * 0.5"),
        ("V.abs().mean() > 0.71",),
        ("y = y + V.real.to(y.dtype)", "y = y + (V * V.conj() + V).imag.to(y.dtype)"),
    ),
    "timeout": Kind(
        ("Timeout(N)",),
        ("V.tick()", "V.tick()", "V.restart()", "V = Timeout(N)", "other = V\nother.left -= 1"),
        ("V.expired", "V", "V.tick() == 1"),
        ("y = y + V.left / N % 2",),
    ),
}
