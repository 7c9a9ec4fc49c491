"""From a call to its ONNX graph, and the states that the graph has."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import onnx_ir as ir

from deploykit.errors import DeploykitError, stage
from deploykit.frontends.pytorch.capture.carrying.state import StateTensor
from deploykit.frontends.pytorch.capture.exporting import Request, captured
from deploykit.frontends.pytorch.capture.tracing.findings import Findings, Precaution, Refused
from deploykit.frontends.pytorch.translation import next_name, translated
from deploykit.graph.edit import ancestors, prune, reads

__all__ = ["graph_of", "next_name"]
_MOST_PLANS = 5  # sets of precautions that are tried


@dataclass(frozen=True)
class CapturedGraph:
    model: ir.Model
    states: list[StateTensor]
    notes: list[str]
    doubts: list[tuple[str, str]]
    writes: bool  # any variable that outlives the call, whether or not it is a state


def graph_of(request: Request) -> CapturedGraph:
    """If no attempt works, the first refusal says the most, unless it was of a numpy array that another could hold."""
    refusals: list[BaseException] = []
    for attempt, findings in _attempts(request):
        try:
            capture = captured(attempt, findings)
            with stage("writing the captured program as ONNX"):
                model = translated(capture, request.inputs, request.outputs)
        except (Refused, DeploykitError) as refusal:
            refusals.insert(0 if Precaution.ARRAYS_AS_TENSORS in findings.precautions else len(refusals), refusal)
            continue
        unchecked = dict.fromkeys(line for line in capture.recording.unchecked if line)
        notes = [f"a stream never has its whole input, so it leaves out the check in {line}" for line in unchecked]
        states = _drop_unread_states(model, capture.states, request.outputs)
        return CapturedGraph(model, states, notes, capture.recording.doubts, bool(capture.states))
    raise DeploykitError(str(refusals[0])) from refusals[0]


def _attempts(request: Request) -> Iterator[tuple[Request, Findings]]:
    """A graph that does not rely on [limit] needs no check of it."""
    plans = [frozenset[Precaution]()]
    for plan in islice(plans, _MOST_PLANS):
        yield replace(request, limits={}), (findings := Findings(set(plan)))
        plans += [wider for x in Precaution if x in findings.might_help and (wider := plan | {x}) not in plans]
    if request.limits.keys() & request.example.keys():
        yield request, Findings()


def _drop_unread_states(model: ir.Model, states: list[StateTensor], outputs: Sequence[str]) -> list[StateTensor]:
    """Such as a buffer that each call overwrites. Gives the others."""
    graph, needed = model.graph, set(outputs)
    while True:
        nodes = ancestors([value for value in graph.outputs if value.name in needed], stop=lambda value: False)
        read = {value.name for node in nodes for value in reads(node) if value.is_graph_input()}
        if (more := {next_name(state.name) for state in states if state.name in read}) <= needed:
            break
        needed |= more
    graph.outputs[:] = [value for value in graph.outputs if value.name in needed]
    prune(graph)
    unread = {state.name for state in states} - read
    graph.inputs[:] = [value for value in graph.inputs if value.name not in unread]
    return [state for state in states if state.name in read]
