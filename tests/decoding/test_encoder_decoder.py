from functools import cache

import numpy as np
import onnx_ir as ir
import pytest

from deploykit.errors import DeploykitError
from deploykit.frontends import normalize
from deploykit.graph.reference import Reference
from tests.decoding.toys import (
    CLASSES,
    LONGEST,
    WIDTH,
    Attentive,
    Odd,
    Plain,
    assert_decoded,
    composed,
    keys,
    python_beam_search,
    python_greedy,
    seeded,
    words,
)

every_model = pytest.mark.parametrize("kind", [Plain, Attentive, Odd])
every_batch = pytest.mark.parametrize("batch", [1, 3, "B"])


@cache
def toy(kind, batch):
    module = seeded(kind)
    return module, module.graphs(batch)


def decoder(kind, batch, /, **changes):
    module, graphs = toy(kind, batch)
    return module, composed(*graphs, **keys(module, **changes))


def loop_body(model):
    (loop,) = [node for node in model.graph if node.op_type == "Loop"]
    return loop.attributes["body"].as_graph()


@every_model
@every_batch
@pytest.mark.parametrize("search", [{}, {"kind": "beam", "beams": 1}], ids=["greedy", "one beam"])
def test_greedy_equals_python(kind, batch, search):
    module, model = decoder(kind, batch, **search)
    reference, lengths = Reference(model), set()
    for rows in words(batch):
        expected = [python_greedy(module, word) for word in rows]
        assert_decoded(reference.run({"word": rows}), expected, LONGEST)
        lengths.update(map(len, expected))
    assert LONGEST in lengths and len(lengths) > 2, "the toy must both end by itself and be cut short"


@every_model
@pytest.mark.parametrize(("batch", "beams", "penalty"), [(3, 3, 1.0), (1, 4, 0.0), ("B", CLASSES + 2, 0.6)])
def test_beam_search_equals_python(kind, batch, beams, penalty):
    module, model = decoder(kind, batch, kind="beam", beams=beams, length_penalty=penalty)
    reference, differs = Reference(model), False
    for rows in words(batch, 6):
        expected = [python_beam_search(module, word, beams, penalty) for word in rows]
        assert_decoded(reference.run({"word": rows}), expected, LONGEST)
        differs |= expected != [python_greedy(module, word) for word in rows]
    assert differs, "the toy must give beam search something to find"


@pytest.mark.parametrize(("kind", "one_by_one"), [(Plain, []), (Attentive, []), (Odd, ["Resize"])])
@pytest.mark.parametrize("batch", [1, "B"])
def test_beams_run_as_one_batch(kind, batch, one_by_one):
    body = loop_body(decoder(kind, batch, kind="beam")[1])
    inner = [node.op_type for graph in body.subgraphs() for node in graph]
    assert [op_type for op_type in inner if op_type not in ("Gather", "Identity")] == one_by_one


@pytest.mark.parametrize("search", [{}, {"kind": "beam"}])
@pytest.mark.parametrize("batch", [1, "B"])
def test_attention_keys_leave_the_loop(search, batch):
    module, graphs = toy(Attentive, batch)
    model = composed(*map(normalize, graphs), **keys(module, **search))
    weight = module.join.weight.numpy()[:, WIDTH:].T
    (value,) = [v for v in model.graph.initializers.values() if np.array_equal(v.const_value.numpy(), weight)]
    assert [node.graph for node in value.consumers()] == [model.graph]


def test_shared_weights_are_stored_once():
    module, model = decoder(Plain, 1)
    stored = [value.const_value.numpy() for graph in model.graphs() for value in graph.initializers.values()]
    assert sum(np.array_equal(array, module.embed.weight.numpy()) for array in stored) == 1


def test_wrong_declared_shapes_are_ignored():
    module, graphs = toy(Attentive, 1)
    encoder, step = (graph.clone() for graph in graphs)
    for value in (*encoder.graph.outputs, *step.graph.outputs):
        value.shape = ir.Shape([1, 11])
    reference = Reference(composed(encoder, step, **keys(module, kind="beam", beams=3)))
    for rows in words(1, 4):
        assert_decoded(reference.run({"word": rows}), [python_beam_search(module, rows[0], 3, 1.0)], LONGEST)


def test_sizes_that_are_each_named_apart():
    module, (encoder, step) = toy(Plain, "B")
    step = step.clone()
    for value in step.graph.inputs:
        value.shape = ir.Shape([dim if isinstance(dim, int) else f"{value.name}_size" for dim in value.shape])
    rows = next(words(3))
    result = Reference(composed(encoder, step, **keys(module, kind="beam", beams=3))).run({"word": rows})
    assert_decoded(result, [python_beam_search(module, word, 3, 1.0) for word in rows], LONGEST)


def test_an_input_called_tokens_keeps_its_name():
    module, (encoder, step) = toy(Plain, 1)
    encoder = encoder.clone()
    encoder.graph.inputs[0].name = "tokens"
    rows = next(words(1))
    result = Reference(composed(encoder, step, **keys(module))).run({"tokens": rows})
    assert_decoded(result | {"tokens": result["decoded_tokens"]}, [python_greedy(module, rows[0])], LONGEST)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"token": "tokn"}, "no input of the step. Did you mean 'token'"),
        ({"logits": "logit"}, "no output of the step. Did you mean 'logits'"),
        ({"end": CLASSES}, "scores only the tokens 0 to 6"),
        ({"feed": {"h": "hn", "memory": "memory"}}, "input 'word' no value"),
        ({"feed": {"h": "hn", "memory": "memory", "word": "words"}}, "no output or input of the encoder"),
        ({"feed": {"h": "hn", "memory": "word", "word": "word"}}, "does not fit the step's 'memory'"),
        ({"state": {"h": "logits", "c": "cn", "seen": "seen_next"}}, "cannot feed 'h'"),
        ({"state": {"token": "hn"}}, "is no state"),
        ({"token": "memory"}, "is not one token's index"),
    ],
)
def test_a_recipe_that_does_not_fit_is_refused(changes, message):
    with pytest.raises(DeploykitError, match=message):
        decoder(Attentive, 1, **changes)


def test_a_free_batch_before_a_step_of_one_row_is_refused():
    (module, (encoder, _)), (_, (_, step)) = toy(Plain, "B"), toy(Plain, 1)
    with pytest.raises(DeploykitError, match=r"Make 'B' 1 in \[shape\]"):
        composed(encoder, step, **keys(module))
