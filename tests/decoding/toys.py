"""Tiny models, and plain Python decoders that call them one row at a time."""

import io
import warnings
from collections import defaultdict
from itertools import groupby

import numpy as np
import onnx
import onnx_ir as ir
import torch
from torch import nn

from deploykit.decoding import compose
from deploykit.recipe.decoding import Decode

CLASSES, WIDTH, START, END, LONGEST = 7, 6, 0, 1, 9
FEATURES, STEPS = 2, 5


def seeded(module_type, *arguments, gain=3.0):
    """Weights large enough for the choices to depend on the input. A toy's seed gives it results of many lengths."""
    torch.manual_seed(getattr(module_type, "seed", 0))
    module = module_type(*arguments).eval().requires_grad_(False)
    for parameter in module.parameters():
        parameter *= gain
    return module


class Method(nn.Module):
    def __init__(self, module, name):
        super().__init__()
        self.module, self.name = module, name

    def forward(self, *inputs):
        return getattr(self.module, self.name)(*inputs)


def traced(module, method, inputs, outputs, opset=17):
    """`inputs` maps each name to an example and its shape, in which a string is a size chosen at run time."""
    free = {name: {i: d for i, d in enumerate(shape) if isinstance(d, str)} for name, (_, shape) in inputs.items()}
    examples = [
        torch.ones([3 if isinstance(dim, str) else dim for dim in shape], dtype=dtype)
        for dtype, shape in inputs.values()
    ]
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Method(module, method).eval(),
            tuple(examples),
            file,
            input_names=list(inputs),
            output_names=outputs,
            dynamic_axes=free,
            opset_version=opset,
            dynamo=False,
        )
    return ir.from_proto(onnx.load_from_string(file.getvalue()))


def composed(model, step=None, **keys):
    result = compose(model, [step] * bool(step), Decode(**keys, **({"step": "step.onnx"} if step else {})))
    onnx.checker.check_model(ir.to_proto(result), full_check=True)
    return result


class Plain(nn.Module):
    """Time comes first, there is no attention, and both halves share the embedding."""

    seed = 11
    feed = state = {"h": "hn"}  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.encoder, self.decoder = nn.GRU(WIDTH, WIDTH, 2), nn.GRU(WIDTH, WIDTH, 2)

    def encode(self, word):
        return self.encoder(self.embed(word.T))[1]

    def step(self, token, h):
        y, h = self.decoder(self.embed(token), h)
        return self.out(y), h

    def graphs(self, batch):
        step = {"token": (torch.int64, [1, batch]), "h": (torch.float32, [2, batch, WIDTH])}
        return (
            traced(self, "encode", {"word": (torch.int64, [batch, "T"])}, ["hn"]),
            traced(self, "step", step, ["logits", "hn"]),
        )

    def begin(self, word):
        return self.encode(word)

    def advance(self, token, h):
        return self.step(torch.tensor([[token]]), h)


class Attentive(nn.Module):
    """Additive attention over joined operands, with coverage; a cell state that starts at zero; an int32 token."""

    seed = 26
    feed = {"h": "hn", "memory": "memory", "word": "word"}  # noqa: RUF012
    state = {"h": "hn", "c": "cn", "seen": "seen_next"}  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.encoder = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.join, self.score = nn.Linear(2 * WIDTH, 5), nn.Linear(5, 1)
        self.location = nn.Conv1d(1, 1, 3, padding=1)
        self.decoder, self.norm = nn.LSTM(2 * WIDTH, WIDTH, batch_first=True), nn.LayerNorm(WIDTH)

    def encode(self, word):
        return self.encoder(self.embed(word))

    def step(self, token, h, c, seen, memory, word):
        query = h[0].unsqueeze(1).repeat(1, memory.shape[1], 1)
        scores = self.score(torch.tanh(self.join(torch.cat([query, memory], 2)))).squeeze(2)
        weights = (scores + self.location(seen[:, None])[:, 0]).masked_fill(word == 0, -1e9).softmax(1)
        x = torch.cat([self.embed(token), weights[:, None] @ memory], -1)
        y, (h, c) = self.decoder(x, (h, c))
        return self.out(self.norm(y[:, -1])), h, c, seen + weights, weights

    def graphs(self, batch):
        step = {
            "token": (torch.int32, [batch, 1]),
            "h": (torch.float32, [1, batch, WIDTH]),
            "c": (torch.float32, [1, batch, WIDTH]),
            "seen": (torch.float32, [batch, "S"]),
            "memory": (torch.float32, [batch, "S", WIDTH]),
            "word": (torch.int64, [batch, "S"]),
        }
        return (
            traced(self, "encode", {"word": (torch.int64, [batch, "T"])}, ["memory", "hn"]),
            traced(self, "step", step, ["logits", "hn", "cn", "seen_next", "weights"], opset=18),
        )

    def begin(self, word):
        memory, h = self.encode(word)
        return h, torch.zeros_like(h), torch.zeros(word.shape), memory, word

    def advance(self, token, carried):
        logits, *states, _ = self.step(torch.tensor([[token]]), *carried)
        return logits, (*states, *carried[3:])


class Odd(nn.Module):
    """A bare cell that ends in a softmax, counts its steps for all rows, and uses an operator with no batching rule."""

    seed = 8
    feed = {"h": "hn"}  # noqa: RUF012
    state = {"h": "hn", "count": "count_next"}  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.cell = nn.GRUCell(WIDTH, WIDTH)

    def encode(self, word):
        return self.embed(word).mean(1).sin()

    def step(self, token, h, count):
        h = self.cell(self.embed(token), h)
        same = nn.functional.interpolate(h[:, None], scale_factor=2)[:, 0, ::2]
        return self.out(same.cumsum(1) * count.cos()).softmax(-1), h, count + 1

    def graphs(self, batch):
        step = {"token": (torch.int64, [batch]), "h": (torch.float32, [batch, WIDTH]), "count": (torch.float32, [1])}
        return (
            traced(self, "encode", {"word": (torch.int64, [batch, "T"])}, ["hn"]),
            traced(self, "step", step, ["logits", "hn", "count_next"]),
        )

    def begin(self, word):
        return self.encode(word), torch.zeros(1)

    def advance(self, token, carried):
        probabilities, *states = self.step(torch.tensor([token]), *carried)
        return probabilities.log(), states


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.gru = nn.GRU(WIDTH, WIDTH, batch_first=True)

    def forward(self, tokens, h=None):
        y, h = self.gru(self.embed(tokens), h)
        return self.out(y), h

    def probabilities(self, tokens, h):
        logits, h = self(tokens, h)
        return logits.softmax(-1), h

    def biased(self, tokens, h, temperature):
        logits, h = self(tokens, h)
        return logits / temperature, h

    def next_logits(self, tokens):
        return self(torch.tensor([tokens]))[0][0, -1].double()


class Forecaster(nn.Module):
    """One network behind each of the interfaces that users write."""

    def __init__(self):
        super().__init__()
        self.rnn, self.out = nn.RNN(FEATURES, WIDTH, batch_first=True), nn.Linear(WIDTH, FEATURES)

    def sequence(self, x, h):
        y, h = self.rnn(x, h)
        return self.out(y), h

    def time_first(self, x, h):
        y, h = self.sequence(x.transpose(0, 1), h)
        return y[:, -1], h

    def cell(self, x, h):
        y, h = self.sequence(x[:, None], h)
        return y[:, 0], h

    def first_feature(self, x, h):
        y, h = self.sequence(x, h)
        return y[..., :1], h

    def window(self, x):
        return self.sequence(x, None)[0]

    def window_last(self, x):
        return self.window(x)[:, -1]

    def ahead(self, history, slides):
        x = torch.from_numpy(history)
        for step in range(STEPS):
            x = torch.cat([x, self.window(x[:, step * slides :])[:, -1:]], 1)
        return x[:, -STEPS:].numpy()


def acoustic(layout, batch="B"):
    """Passes its scores through in the given order of axes, and halves the lengths."""
    return ir.from_onnx_text(f"""<ir_version: 9, opset_import: ["": 17]>
        net (float[{batch}, T, 3] scores, int32[{batch}] samples) => (float[?, ?, ?] logits, int32[?] frames)
        <int32 two = {{2}}> {{
            logits = Transpose<perm = {["BTC".index(axis) for axis in layout]}>(scores)
            frames = Div(samples, two)
        }}""")


def best_path(scores, blank):
    return [label for label, _ in groupby(scores.argmax(1).tolist()) if label != blank]


def log_softmax(scores):
    return torch.as_tensor(scores).double().log_softmax(-1).numpy()


def python_prefix_search(scores, blank, beams):
    """Each prefix has the probability of its alignments that end in a blank, and that of the others."""
    alive = {(): np.array([1.0, 0.0])}
    for frame in np.exp(log_softmax(scores)):
        found = defaultdict(lambda: np.zeros(2))
        for prefix, (silent, speaking) in alive.items():
            found[prefix] += (silent + speaking) * frame[blank], speaking * frame[prefix[-1]] if prefix else 0
            for token in set(range(len(frame))) - {blank}:
                found[(*prefix, token)][1] += (silent + speaking * (prefix[-1:] != (token,))) * frame[token]
        alive = dict(sorted(found.items(), key=lambda item: -item[1].sum())[:beams])
    return list(next(iter(alive)))


def keys(module, **changes):
    table = {"token": "token", "logits": "logits", "start": START, "end": END, "max_length": LONGEST}
    return table | {"feed": module.feed, "state": module.state} | changes


def python_greedy(module, word):
    token, carried, tokens = START, module.begin(torch.from_numpy(word[None])), []
    while len(tokens) < LONGEST:
        logits, carried = module.advance(token, carried)
        if (token := int(logits.argmax())) == END:
            break
        tokens.append(token)
    return tokens


def python_beam_search(module, word, beams, penalty):
    """With no early stop."""
    alive, results = [(0.0, [START], module.begin(torch.from_numpy(word[None])))], []
    for steps in range(1, LONGEST + 1):
        candidates = []
        for total, tokens, carried in alive:
            logits, carried = module.advance(tokens[-1], carried)
            for token, gain in enumerate(logits.flatten().double().log_softmax(0).tolist()):
                candidates.append((total + gain, [*tokens, token], carried))
        alive = []
        for total, tokens, carried in sorted(candidates, key=lambda candidate: -candidate[0])[:beams]:
            if tokens[-1] == END or steps == LONGEST:
                results.append((total / steps**penalty, [token for token in tokens[1:] if token != END]))
            else:
                alive.append((total, tokens, carried))
    return max(results, key=lambda result: result[0])[1]


def assert_decoded(result, rows, width, padding=END):
    assert result["tokens"].dtype == result["length"].dtype == np.int64
    assert result["tokens"].tolist() == [row + [padding] * (width - len(row)) for row in rows]
    assert result["length"].tolist() == [len(row) for row in rows]


def words(batch, count=12):
    random = np.random.default_rng(0)
    for index in range(count):
        yield random.integers(0, CLASSES, (1 + index % 4 if isinstance(batch, str) else batch, 1 + index % 6))
