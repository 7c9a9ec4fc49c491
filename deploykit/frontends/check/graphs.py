"""Checks of one phase of an export against the phase before it."""

from collections.abc import Sequence

import onnx
import onnx_ir as ir

from deploykit.errors import stage
from deploykit.frontends.check.judge import Judge, Replay, Trial, tolerance_of
from deploykit.frontends.check.original import Original
from deploykit.frontends.probes import Probe, Sizes
from deploykit.graph.reference import Reference, Run
from deploykit.samples import Arrays
from deploykit.samples.inference import Stream

# A stream is checked in about this many calls, of an odd length so that they meet each phase of a stride.
_CALLS = 24


def check_valid(model: ir.Model, raw: bool = False) -> None:
    proto = ir.to_proto(model)
    if raw:  # other tools may leave an output's shape out, which ONNX forbids and nobody minds
        del proto.graph.output[:]
    with stage("checking that the graph is valid ONNX"):
        onnx.checker.check_model(proto)


def check_results(model: ir.Model, probes: Sequence[Probe], made_by: Run) -> None:
    """`made_by` gave the probes' results."""
    hold_to_probes(_judge(model, probes, made_by), probes)


def check_chunks(model: ir.Model, probes: Sequence[Probe], made_by: Run) -> None:
    """A streamed model, given a few frames at a time, must give the whole sequence's results."""
    hold_to_probes(_judge(model, probes, made_by), probes, _in_chunks)


def _in_one_call(reference: Reference, calls: Stream) -> list[Arrays]:
    """With the next value of each state."""
    return [reference.run(calls[0])]


def hold_to_probes(judge: Judge, probes: Sequence[Probe], replay: Replay = _in_one_call) -> None:
    for probe in probes:
        judge.hold(Trial(at(probe.sizes), [probe.feeds]), [probe.results], replay)


def at(sizes: Sizes) -> str:
    return "".join(f", {name} = {size}" for name, size in sizes.items()).replace(",", " at", 1)


def _judge(model: ir.Model, probes: Sequence[Probe], made_by: Run) -> Judge:
    return Judge(model, Original(lambda: made_by), tolerance_of(model), probes[0].results)


def _in_chunks(reference: Reference, calls: Stream) -> list[Arrays]:
    whole, feeds = reference.interface, calls[0]
    chunks = whole.in_chunks(max(whole.sizes(feeds)[str(whole.stream)] // _CALLS, 2) | 1).calls(feeds)
    return [whole.join(reference.run_stream(list(chunks)))]
