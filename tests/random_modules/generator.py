"""Write a small PyTorch module at random, from the idioms of streaming code.

Its variables have kinds (a counter, a timer, a mode, a window...) and homes (an attribute, a class, a global...). Its
statements read and change them under branches and loops. A `stream` takes one frame a call, a `sequence` keeps its
variables in a loop over time, and `chunks` does both.
"""

import random
import re
import textwrap

from tests.random_modules.idioms import HEADER, KINDS

FORMS = ("stream", "stream", "sequence", "chunks")
_HOMES = ("self.{}", "self.{}", "self.{}", "self.{}", "Net.{}", "SHARED.{}", 'self.state["{}"]', "self.inner.{}")
_OF_THE_INPUT = ("x.abs().mean() > 0.05", "x.abs().max() > 4", "x[0, 0] > 0", "x.sum().item() < -0.5")
_TENSORS = ("x", "y", "torch.tanh(y)", "(x * 0.5)")


class Writer:
    def __init__(self, seed, small=False):
        self.random, self.small = random.Random(seed), small
        self.form = self.random.choice(FORMS)
        self.variables = []  # each as its text, its kind and its number
        for place in range(self.random.randint(1, 2) if small else self.random.randint(2, 4)):
            home = "{}" if self.form == "sequence" and self.random.random() < 0.8 else self.random.choice(_HOMES)
            kind = self.random.choice(list(KINDS))
            self.variables.append((home.format(f"{kind}_{place}"), KINDS[kind], self.random.choice([2, 3, 5, 12])))

    def source(self):
        firsts = [f"{name} = {self._text(kind.firsts, (name, kind, n))}" for name, kind, n in self.variables]
        step = [
            self._statement(0) for _ in range(self.random.randint(1, 2) if self.small else self.random.randint(3, 5))
        ]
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
