"""The `onnx` package's node tests, through real artifacts.

`python -m tests.compiler.node_suite` runs them all, then rewrites must_pass.txt and the lists in docs/operators.md.
"""

import itertools
import textwrap
import warnings
from collections import defaultdict
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx.backend.test.case.node import collect_testcases

import deploykit
from deploykit.compiler import signature_of
from deploykit.errors import DeploykitError
from deploykit.passes.opsets import within_opsets
from tests.compiler.running import artifact, side_by_side

MUST_PASS = Path(__file__).with_name("must_pass.txt")
DOCS = Path(__file__).parents[2] / "docs" / "operators.md"
LIST_HEAD = "**Every case passes:**"
PASSED, REFUSED = "passed", "refused"
CASES_PER_ARTIFACT = 60
# The inputs that a model has as weights or settings. Other operators' small integer inputs are settings too.
WEIGHTS = dict.fromkeys(["RNN", "GRU", "LSTM"], (1, 2, 3, 7)) | {
    "Conv": (1, 2),
    "ConvTranspose": (1, 2),
    "Gemm": (1, 2),
    "Resize": (1, 2, 3),
    "CumSum": (1,),
    "CumProd": (1,),
    "Upsample": (1,),
    "MelWeightMatrix": range(5),
    "OneHot": (1,),
    "ConstantOfShape": (0,),
    "Dropout": (1, 2),
}
ALL_DATA = ("Gather", "Scatter", "Loop", "If", "Range", "ReverseSequence", "RNN", "GRU", "LSTM")


@cache
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {case.name: case for case in collect_testcases(None)}


def operator_of(case):
    nodes = [node.op_type for node in case.model.graph.node]
    return nodes[-1] if "_expanded" not in case.name else None


def _array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def prepare(case):
    """The model with its weights made constant, its other inputs and its results."""
    model, ((inputs, outputs), *_) = onnx.ModelProto(), case.data_sets
    model.CopyFrom(case.model)
    graph, node = model.graph, model.graph.node[0]
    if not all(value.type.HasField("tensor_type") for value in (*graph.input, *graph.output)):
        raise DeploykitError("only tensors")
    feeds = {value.name: _array(given) for value, given in zip(graph.input, inputs, strict=True)}
    for number, value in enumerate(list(graph.input)):
        array = feeds[value.name]
        weight = value.name in (node.input[i] for i in WEIGHTS.get(node.op_type, ()) if i < len(node.input))
        setting = number and array.dtype.kind == "i" and array.ndim <= 1 and not node.op_type.startswith(ALL_DATA)
        if weight or (setting and array.dtype != _array(inputs[0]).dtype):
            graph.initializer.append(onnx.numpy_helper.from_array(feeds.pop(value.name), value.name))
            graph.input.remove(value)
    for value in graph.input:
        value.type.CopyFrom(
            onnx.helper.make_tensor_type_proto(value.type.tensor_type.elem_type, feeds[value.name].shape)
        )
    standard = ir.from_proto(model)
    standard.opset_imports.setdefault("", 17)
    standard = within_opsets(standard)
    signature_of(standard)
    model = ir.to_proto(standard)
    return (
        model,
        feeds,
        {value.name: _array(result) for value, result in zip(case.model.graph.output, outputs, strict=True)},
    )


def _opset(model):
    return next((entry.version for entry in model.opset_import if not entry.domain), 17)


def _verdict(case, expected, got):
    for name, want in expected.items():
        have = got[name]
        if (have.dtype, have.shape) != (want.dtype, want.shape):
            return f"{name} is {have.dtype}{have.shape}, not {want.dtype}{want.shape}"
        # The stored results of float32 sums carry rounding of their own, in proportion to the largest value.
        floor = case.atol + 1e-6 * np.abs(want[np.isfinite(want)]).max(initial=0) if want.dtype.kind == "f" else 0
        if not (np.allclose(have, want, case.rtol, floor, equal_nan=True) if floor else np.array_equal(have, want)):
            return f"{name} is {have.ravel()[:6]}, not {want.ravel()[:6]}"
    return PASSED


def _run_together(batch):
    try:
        model = deploykit.load(artifact(side_by_side([model for _, (model, _, _) in batch])))
        got = model.run({f"{i}_{name}": x for i, (_, (_, feeds, _)) in enumerate(batch) for name, x in feeds.items()})
    except DeploykitError as error:
        if len(batch) == 1:
            return {batch[0][0].name: f"failed: {error}"}
        return _run_together(batch[: len(batch) // 2]) | _run_together(batch[len(batch) // 2 :])
    return {
        case.name: _verdict(case, expected, {name: got[f"{i}_{name}"] for name in expected})
        for i, (case, (_, _, expected)) in enumerate(batch)
    }


def run_cases(names):
    """Each case's verdict: PASSED, REFUSED, or what went wrong."""
    verdicts, by_opset = {}, defaultdict(list)
    for name in names:
        try:
            prepared = prepare(cases()[name])
            by_opset[_opset(prepared[0])].append((cases()[name], prepared))
        except DeploykitError:
            verdicts[name] = REFUSED
    for group in by_opset.values():
        for start in range(0, len(group), CASES_PER_ARTIFACT):
            verdicts |= _run_together(group[start : start + CASES_PER_ARTIFACT])
    return verdicts


def operator_cases():
    """Without the twins that spell an operator out, which is how those without code of their own compile anyway."""
    return sorted(name for name, case in cases().items() if operator_of(case))


def listing(passing):
    whole, partial = [], []
    names = sorted(operator_cases(), key=lambda name: operator_of(cases()[name]))
    for op, own in itertools.groupby(names, lambda name: operator_of(cases()[name])):
        passes = [name in passing for name in own]
        if all(passes):
            whole.append(op)
        elif any(passes):
            partial.append(f"{op} ({sum(passes)}/{len(passes)})")
    paragraphs = [f"{LIST_HEAD} {', '.join(whole)}.", f"**This share of the cases passes:** {', '.join(partial)}."]
    return "\n\n".join(textwrap.fill(paragraph, 120) for paragraph in paragraphs) + "\n"


if __name__ == "__main__":
    results = run_cases(operator_cases())
    for name, verdict in results.items():
        if verdict not in (PASSED, REFUSED):
            print(name, verdict)
    passed = sorted(name for name, verdict in results.items() if verdict == PASSED)
    print(f"{len(passed)} pass and {list(results.values()).count(REFUSED)} are refused, of {len(results)}")
    MUST_PASS.write_text("".join(f"{name}\n" for name in passed))
    DOCS.write_text(DOCS.read_text().partition(LIST_HEAD)[0] + listing(set(passed)))
