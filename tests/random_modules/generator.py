"""Write a small PyTorch module at random, from the idioms of streaming code.

Its variables have kinds (a counter, a timer, a mode, a window...) and homes (an attribute, a class, a global...). Its
statements read and change them under branches and loops. A `stream` takes one frame a call, a `sequence` keeps its
variables in a loop over time, and `chunks` does both.
"""

import random
import re
import textwrap
from dataclasses import dataclass

FORMS = ("stream", "stream", "sequence", "chunks")
HEADER = """\
import enum
import math
from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace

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
}
_HOMES = ("self.{}", "self.{}", "self.{}", "self.{}", "Net.{}", "SHARED.{}", 'self.state["{}"]', "self.inner.{}")
_OF_THE_INPUT = ("x.abs().mean() > 0.05", "x.abs().max() > 4", "x[0, 0] > 0", "x.sum().item() < -0.5")
_TENSORS = ("x", "y", "torch.tanh(y)", "(x * 0.5)")


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.form = self.random.choice(FORMS)
        self.variables = []  # each as its text, its kind and its number
        for place in range(self.random.randint(2, 4)):
            home = "{}" if self.form == "sequence" and self.random.random() < 0.8 else self.random.choice(_HOMES)
            kind = self.random.choice(list(KINDS))
            self.variables.append((home.format(f"{kind}_{place}"), KINDS[kind], self.random.choice([2, 3, 5, 12])))

    def source(self):
        firsts = [f"{name} = {self._text(kind.firsts, (name, kind, n))}" for name, kind, n in self.variables]
        step = [self._statement(0) for _ in range(self.random.randint(3, 5))]
        for variable in self.variables:  # so that each one counts
            step.insert(self.random.randint(0, len(step)), self._text(variable[1].updates, variable))
            step.insert(self.random.randint(0, len(step)), self._text(variable[1].reads, variable))
        if self.random.random() < 0.25:
            leave = "return y * 0.5" if self.form == "stream" else self.random.choice(["continue", "break"])
            kept = "" if self.form == "stream" else "ys.append(y)\n"
            step.insert(self.random.randint(1, len(step)), f"if {self._test()}:\n{_indented(kept + leave)}")
        step = "\n".join(["y = torch.tanh(self.fc(x))", *step])
        if self.form == "stream":
            body = f"{step}\nreturn y"
        else:
            loop = self.random.choice(
                ["for x in frames.unbind(1):", "for t in range(frames.size(1)):\n    x = frames[:, t]"]
            )
            body = "\n".join([*firsts * (self.form == "sequence"), "ys = []", loop, _indented(step + "\nys.append(y)")])
            body = f"frames = x\n{body}\nreturn torch.stack(ys, 1)"
        layers = [
            "super().__init__()",
            "self.fc, self.gru, self.lstm = nn.Linear(4, 4), nn.GRUCell(4, 4), nn.LSTMCell(4, 4)",
            "self.rnn = nn.GRU(4, 4)",
            "self.heads, self.inner, self.state = nn.ModuleList([nn.Linear(4, 4), nn.Tanh()]), nn.Identity(), {}",
            *firsts * (self.form != "sequence"),
        ]
        methods = ["def __init__(self):", _indented("\n".join(layers)), "\ndef forward(self, x):", _indented(body)]
        return "\n".join(
            [HEADER, "SHARED = SimpleNamespace()\n\n", "class Net(nn.Module):", _indented("\n".join(methods)), ""]
        )

    def _statement(self, depth):
        roll = self.random.random()
        if depth < 2 and roll < 0.6 - 0.3 * depth:
            text = f"if {self._test()}:\n{self._block(depth)}"
            text += f"\nelif {self._test()}:\n{self._block(depth)}" * (self.random.random() < 0.2)
            return text + f"\nelse:\n{self._block(depth)}" * (self.random.random() < 0.4)
        if depth < 2 and roll > 0.95:
            return f"for _ in range(2):\n{self._block(1)}"
        if depth < 2 and roll > 0.92:
            raising = f"if {self._test()}:\n    raise ValueError\n{self._statement(2)}"
            return f"try:\n{_indented(raising)}\nexcept ValueError:\n{self._block(1)}"
        variable = self.random.choice(self.variables)
        return self._text(variable[1].updates if self.random.random() < 0.8 else variable[1].reads, variable)

    def _block(self, depth):
        return _indented("\n".join(self._statement(depth + 1) for _ in range(self.random.randint(1, 2))))

    def _test(self):
        def one():
            variable = self.random.choice(self.variables)
            return (
                self.random.choice(_OF_THE_INPUT)
                if self.random.random() < 0.5
                else self._text(variable[1].tests, variable)
            )

        return f"({one()}) {self.random.choice(['and', 'or'])} ({one()})" if self.random.random() < 0.2 else one()

    def _text(self, choices, variable):
        name, _, number = variable
        words = {"V": name, "N": str(number), "K": str(self.random.randint(1, 6))}
        text = re.sub(r"\b[VNK]\b", lambda word: words[word[0]], self.random.choice(choices))
        return re.sub("@", lambda _: self.random.choice(_TENSORS), text)


def _indented(text):
    return textwrap.indent(text, "    ")
