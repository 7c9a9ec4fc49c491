"""Each kind of decoder tells probabilities from logits by the graph, and gives what a loop in Python gives."""

from itertools import pairwise

import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch import nn

import deploykit
from deploykit.decoding.probabilities import gives_probabilities
from deploykit.errors import DeploykitError
from deploykit.graph.reference import Reference
from deploykit.recipe.decoding import Decode
from tests.decoding import test_transducer
from tests.decoding.toys import (
    CLASSES,
    END,
    LONGEST,
    START,
    WIDTH,
    assert_decoded,
    composed,
    keys,
    log_softmax,
    python_beam_search,
    python_greedy,
    python_prefix_search,
    seeded,
    traced,
    words,
)

CTC = {"kind": "ctc", "logits": "y", "blank": 0, "time_axis": 1}
BRANCHES = """y = If(flag) <then_branch = t () => (float[1, T, 3] a) {{ a = {} }},
    else_branch = e () => (float[1, T, 3] b) {{ b = {} }}>"""
PROBABILITIES = [
    "y = Identity(p)",
    "e = Exp(z) total = ReduceSum(e, last) y = Div(e, total)",
    "logs = LogSoftmax(z) y = Exp(logs)",
    "t = Transpose(p) y = Transpose(t)",
    "m = Greater(z, zero) y = Where(m, p, zero)",
    "m = Cast<to = 1>(ids) y = Mul(p, m)",
    "g = Sigmoid(z) r = Sub(one, g) a = Mul(g, p) b = Mul(r, p) y = ScatterElements<reduction = 'add'>(a, ids, b)",
    "y = Clip(p, zero, one)",
    "y = Scan<num_scan_inputs = 1, body = b (float[T, 3] row) => (float[T, 3] q) { q = Softmax(row) }>(z)",
    BRANCHES.format("Softmax(x)", "Identity(p)"),
]
LOGITS = [
    "y = Identity(x)",
    "y = Relu(z)",
    "y = Log(p)",
    "y = MatMul(p, w)",
    "y = Add(z, p)",
    "g = Sigmoid(x) y = Mul(g, z)",
    "m = Greater(p, zero) y = Where(m, z, minus)",
    BRANCHES.format("LogSoftmax(x)", "Identity(z)"),
]
IN_DOUBT = ["y = Sigmoid(z)", "y = Mul(p, x)", "y = Neg(p)", BRANCHES.format("Identity(p)", "Identity(z)")]


def scorer(nodes):
    """`z` are logits, and `p` their softmax."""
    inputs = ["float[1, T, 3] x", *(each for each in ("bool flag", "int64[1, T, 3] ids") if each.split()[-1] in nodes)]
    return ir.from_onnx_text(f"""<ir_version: 9, opset_import: ["": 17]> net ({", ".join(inputs)}) => (float[1, T, 3] y)
        <float[3, 3] w = {{2, -1, 0, 0, 2, -1, -1, 0, 2}}, float zero = {{0}}, float one = {{1}}, float minus = {{-99}},
        int64[1] last = {{-1}}> {{ z = MatMul(x, w) p = Softmax(z) {nodes.replace("'", '"')} }}""")


@pytest.mark.parametrize("nodes", [*PROBABILITIES, *LOGITS, *IN_DOUBT])
def test_the_graph_tells_them_apart(nodes):
    def told(**keys):
        model = scorer(nodes)
        return gives_probabilities(model, model.graph.outputs[0], Decode(**CTC, **keys), {})

    if nodes in IN_DOUBT:
        told()  # the best path is the same either way
        with pytest.raises(DeploykitError, match="Set probabilities = true"):
            told(beams=2)
    else:
        assert told(beams=2) == (nodes in PROBABILITIES)
    assert told(beams=2, probabilities=True) and not told(beams=2, probabilities=False)


def test_a_run_that_contradicts_the_graph_is_refused_until_the_recipe_says(tmp_path):
    ir.save(scorer("e = Mul(z, z) total = ReduceSum(e, last) y = Div(e, total)"), tmp_path / "net.onnx")
    with pytest.raises(DeploykitError, match="Set probabilities = true"):
        deploykit.export(tmp_path / "net.onnx", tmp_path / "m.onnx", decode=CTC | {"scores": True})
    deploykit.export(tmp_path / "net.onnx", tmp_path / "m.onnx", decode=CTC | {"scores": True, "probabilities": True})
    got = Reference(ir.load(tmp_path / "m.onnx")).run({"x": np.float32([[[0, 1, 0]]])})
    np.testing.assert_allclose(got["scores"], np.log([[4 / 5]]), rtol=1e-5)


@pytest.mark.parametrize(
    ("nodes", "stated"), [(PROBABILITIES[0], None), (PROBABILITIES[1], None), (PROBABILITIES[0], False)]
)
def test_ctc(nodes, stated):
    """A model may have been trained with a second softmax."""
    x, model = np.float32(np.random.default_rng(0).normal(size=(1, 20, 3))), scorer(nodes)
    (scores,) = Reference(model).run({"x": x})["y"]
    scores = np.log(scores) if stated is None else scores
    got = Reference(composed(model, **CTC, beams=3, scores=True, frames=True, probabilities=stated)).run({"x": x})
    assert_decoded(got, [tokens := python_prefix_search(scores, 0, 3)], 20, 0)
    expected = log_softmax(scores)[got["frames"][0, : len(tokens)], tokens]
    np.testing.assert_allclose(got["scores"][0, : len(tokens)], expected, atol=1e-5)


class Pointer(nn.Module):
    """It mixes its vocabulary with a copy of the input, and never repeats a token. So no row adds up to 1."""

    feed = {"h": "hn", "memory": "memory", "word": "word"}  # noqa: RUF012
    state = {"h": "hn"}  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.embed, self.cell = nn.Embedding(CLASSES, WIDTH), nn.GRUCell(WIDTH, WIDTH)
        self.out, self.gate = nn.Linear(WIDTH, CLASSES), nn.Linear(WIDTH, 1)

    def encode(self, word):
        return {"memory": (memory := self.embed(word)), "hn": memory.mean(1)}

    def step(self, token, h, memory, word):
        h = self.cell(self.embed(token), h)
        attention, gate = (memory @ h[..., None])[..., 0].softmax(1), self.gate(h).sigmoid()
        mixed = (gate * self.out(h).softmax(1)).scatter_add(1, word, (1 - gate) * attention)
        return mixed.masked_fill(torch.arange(CLASSES) == token[:, None], 0), h

    def speak(self, token, h):
        return self.step(token, h, self.embed.weight[None], torch.arange(CLASSES)[None])

    def begin(self, word):
        encoded = self.encode(word)
        return encoded["hn"], encoded["memory"], word

    def advance(self, token, carried):
        probabilities, h = self.step(torch.tensor([token]), *carried)
        return probabilities.log(), (h, *carried[1:])

    def scores(self, tokens, carried):
        """The log-probability of each token after the first."""
        found = []
        for token, following in pairwise(tokens):
            logits, carried = self.advance(token, carried)
            found.append(log_softmax(logits)[0, following])
        return np.pad(found, (0, LONGEST - len(found)))


@pytest.mark.parametrize("kind", [pytest.param("greedy", marks=pytest.mark.slow), "beam"])
def test_a_pointer_network(kind, tmp_path):
    module = seeded(Pointer)
    decode = keys(module, kind=kind, step="step", scores=True)
    recipe = {"shape": {"word": [1, "T"]}, "dtype": {"word": "int64"}, "decode": decode}
    reference = Reference(ir.load(deploykit.export(module.encode, tmp_path / "m.onnx", **recipe).path))
    for (word,) in words(1, 6):
        tokens = python_greedy(module, word) if kind == "greedy" else python_beam_search(module, word, 4, 1.0)
        assert_decoded(got := reference.run({"word": word[None]}), [tokens], LONGEST)
        expected = module.scores([START, *tokens], module.begin(torch.tensor(word[None])))
        np.testing.assert_allclose(got["scores"][0], expected, atol=1e-4)


def test_sampling():
    module = seeded(Pointer)
    step = traced(module, "speak", {"token": (torch.int64, [1]), "h": (torch.float32, [1, WIDTH])}, ["logits", "hn"])
    model = composed(
        step, kind="sample", token="token", logits="logits", state={"h": "hn"}, max_length=LONGEST, scores=True
    )
    got = Reference(model).run({"prompt": [[END]], "temperature": np.float32(2), "seed": np.int64(1)})
    tokens = [END, *got["tokens"][0].tolist()]
    assert np.diff(tokens).all(), "a token of probability 0 is never drawn"
    first = torch.zeros(1, WIDTH), module.embed.weight[None], torch.arange(CLASSES)[None]
    np.testing.assert_allclose(got["scores"][0], module.scores(tokens, first), atol=1e-4)


def test_a_transducer(tmp_path):
    class Normalising(test_transducer.Stateless):
        def probabilities(self, frame, prediction):
            weights = self.join(frame, prediction).exp()
            return weights / weights.sum(-1, keepdim=True)

    module, x = seeded(Normalising), test_transducer.sound(1, 30)
    decode = {"kind": "transducer", "predictor": "predict", "joiner": "probabilities", "blank": 0, "time_axis": 1}
    decode |= {"context": [-1, 0], "max_symbols": 1, "scores": True}
    path = deploykit.export(module.encode, tmp_path / "m.onnx", shape={"x": list(x.shape)}, decode=decode).path
    tokens, _, scores = test_transducer.search(module, x[0], 1)
    assert_decoded(got := Reference(ir.load(path)).run({"x": x}), [tokens], 30, 0)
    np.testing.assert_allclose(got["scores"][0, : len(tokens)], scores, atol=1e-4)
    assert tokens
