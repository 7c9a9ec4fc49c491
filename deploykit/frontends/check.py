"""Hold an exported model against what its source gave."""

from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir

from deploykit.errors import CheckFailed, DeploykitError, stage
from deploykit.frontends.probes import Probe
from deploykit.graph.reference import Arrays, Reference, Run

# The largest error, as a share of the result's size. Rounding to integers turns any last bit into a whole step.
TOLERANCE, QUANTIZED_TOLERANCE = 1e-3, 5e-2
NEGLIGIBLE = 1e-6
# A stream is checked in about this many calls, of an odd length so that they meet each phase of a stride.
_CALLS = 24
_ADVICE = "Try `simplify = false` or fixed sizes in [shape], and see each phase with --dump."


def check_valid(model: ir.Model, raw: bool = False) -> None:
    proto = ir.to_proto(model)
    if raw:  # other tools may leave an output's shape out, which ONNX forbids and nobody minds
        del proto.graph.output[:]
    with stage("checking that the graph is valid ONNX"):
        onnx.checker.check_model(proto)


def check_results(model: ir.Model, probes: Sequence[Probe], quantized: bool = False) -> None:
    reference = Reference(model)
    for probe in probes:
        _compared(reference.run, probe, probes[0], QUANTIZED_TOLERANCE if quantized else _tolerance(model))


def check_chunks(model: ir.Model, probes: Sequence[Probe]) -> None:
    """A streamed model, given a few frames at a time, must give the whole sequence's results."""
    reference = Reference(model)

    def run(feeds: Arrays) -> Arrays:
        whole = reference.interface
        calls = whole.in_chunks(max(whole.sizes(feeds)[str(whole.stream)] // _CALLS, 2) | 1).calls(feeds)
        return whole.join(reference.run_stream(list(calls)))

    for probe in probes:
        _compared(run, probe, probes[0], _tolerance(model))


def _tolerance(model: ir.Model) -> float:
    return QUANTIZED_TOLERANCE if any("Quantize" in node.op_type for node in model.graph.all_nodes()) else TOLERANCE


def _compared(run: Run, probe: Probe, usual: Probe, tolerance: float) -> None:
    where = "".join(f", {name} = {size}" for name, size in probe.sizes.items()).replace(",", " at", 1)
    try:
        results = run(probe.feeds)
    except DeploykitError as cause:
        raise CheckFailed(f"the source runs{where}, but its export {cause} {_ADVICE}") from cause
    for name, expected in probe.results.items():
        got = results[name]
        if expected.ndim < usual.results[name].ndim:  # the source squeezed a run-time size of 1 away
            expected, got = expected.squeeze(), got.squeeze()
        if difference := _difference(expected, got, tolerance):
            raise CheckFailed(f"the export differs from its source{where}: {name!r} {difference}. {_ADVICE}")


def _difference(expected: np.ndarray, got: np.ndarray, tolerance: float) -> str | None:
    if expected.shape != got.shape:
        return f"has shape {list(got.shape)}, not {list(expected.shape)}"
    if expected.dtype.kind != "f":
        # A near tie may turn an argmax.
        wrong = np.count_nonzero(expected != got)
        return f"has {wrong} of {got.size} values wrong" if wrong > tolerance * got.size else None
    # Masked scores, infinite or nearly so, must match but would drown every other error.
    usual = np.abs(expected) < 1e4 * max(1, np.median(np.abs(expected)) if expected.size else 1)
    if not np.allclose(expected[~usual], got[~usual], rtol=tolerance, equal_nan=True):
        return "has its largest values, infinities or NaNs in other places"
    error, size = (np.abs(x, dtype=np.float64).max(initial=0) for x in (expected[usual] - got[usual], expected[usual]))
    return None if error <= tolerance * size + NEGLIGIBLE else f"is off by {error:.3g}, in values up to {size:.3g}"
