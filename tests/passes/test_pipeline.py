"""What the passes state and report. The invariants themselves are checked around every pass that any test runs."""

from pathlib import Path

import onnx_ir as ir
import pytest

from deploykit.frontends.onnx_source import onnx_source
from deploykit.graph.files import load_model
from deploykit.passes import invariants
from deploykit.passes.base import ALWAYS, graph_pass
from deploykit.passes.opsets import has_usual_opset
from deploykit.passes.pipeline import PASSES
from deploykit.recipe import Recipe
from tests.graphs import in_memory

KERAS = Path(__file__).parents[1] / "frontends" / "keras"
IDLE = """y = Scan(x, x) <num_scan_inputs = 1,
    body = b (float[2] s, float f) => (float[2] n) { n = Identity(s) }>"""
# A graph that each invariant does not hold for.
BROKEN = {
    invariants.is_sorted: "y = Neg(a) a = Neg(x)",
    invariants.has_unique_names: "a = Neg(x) y = If(x) <then_branch = t () => (float a) { a = Neg(x) }>",
    invariants.is_standardized: "y = RNN<layout = 1>(x, x, x)",
    invariants.has_only_standard_operators: "y = com.microsoft.Gelu(x)",
    invariants.has_constants_as_initializers: "c = Constant<value_float = 1.0>() y = Add(x, c)",
    invariants.has_nothing_unused: "a = Neg(x) y = Neg(x)",
    invariants.carries_only_what_changes: IDLE,
}


def graph(body):
    return in_memory(f"g (float[2] x) => (float[2] y) {{ {body} }}")


def test_what_each_pass_needs_is_ensured_before_it():
    ensured = {*ALWAYS, invariants.is_standardized}
    for each in PASSES:
        assert ensured >= {*each.preconditions}, each.name
        ensured |= {*each.postconditions}


@pytest.mark.parametrize("invariant", BROKEN)
def test_a_broken_invariant_is_caught_on_either_side_of_a_pass(invariant):
    def spoil(model):
        return graph(BROKEN[invariant])

    with pytest.raises(ir.passes.PreconditionError, match=f"spoil needs {invariant.__name__}"):
        graph_pass(needs=[invariant])(spoil)(graph(BROKEN[invariant]))
    with pytest.raises(ir.passes.PostconditionError, match=f"spoil does not ensure {invariant.__name__}"):
        graph_pass(needs=[has_usual_opset], ensures=[invariant])(spoil)(graph("y = Neg(x)"))


def text_of(model):
    """Whatever the order in which its weights and declared shapes are listed."""
    graph = ir.to_proto(model).graph
    return [*map(str, (*graph.input, *graph.node, *graph.output))], {*map(str, (*graph.initializer, *graph.value_info))}


@pytest.mark.parametrize("name", ["gru", "masked_bilstm"])
def test_a_pass_reports_a_change_only_when_it_made_one(name):
    model, reports = onnx_source(load_model(KERAS / f"{name}.onnx"), Recipe(model="model")).model, []
    for each in PASSES:
        for _ in range(2):
            before = text_of(model)
            reports.append(each(model).modified)
            assert reports[-1] == (text_of(model) != before), each.name
    assert any(reports[::2]) and not all(reports[::2])
    assert {each.name for each, again in zip(PASSES, reports[1::2], strict=True) if again} <= {"simplify"}
