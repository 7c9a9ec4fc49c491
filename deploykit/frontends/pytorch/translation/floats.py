"""Tell Python's floats, which keep their 64 bits, from the model's own float64 tensors, which become float32."""

from collections import defaultdict
from typing import TYPE_CHECKING, Any

import torch

from deploykit.frontends.pytorch.capture.exporting import Capture
from deploykit.frontends.pytorch.events import Branch, Loop, Number, Receive, Send

if TYPE_CHECKING:
    from deploykit.frontends.pytorch.translation.program import Program, Value


def python_floats(program: "Program", capture: Capture) -> list["Value"]:
    """The float64 values that are linked to a boxed number with no conversion on the way. All, as `doubles` has it."""
    groups: list[list[Any]] = [[state.parameter, state.next] for state in capture.states]
    pending: list[Any] = []
    for step in (step for steps in program.regions.values() for step in steps):
        groups.append([x for x in (*step.operands, *step.results) if x.example.dtype == torch.float64])
        if capture.recording.keeps_float64 or isinstance(step.action, Number):
            pending += groups[-1]
        match step.action:
            case Send(handle) | Receive(handle):
                groups[-1].append(handle)
            case Branch(merged=merged):
                groups += [[each.then, each.otherwise, each.result] for each in merged]
            case Loop(carried=carried, collected=collected):
                groups += [[x.initial or x.result, x.parameter, x.result, *vars(x.yielded).values()] for x in carried]
                groups += [[x.result, *vars(x.yielded).values()] for x in collected]
    neighbours: dict[Any, list[Any]] = defaultdict(list)
    for group in groups:
        for member in group:
            neighbours[member] += group
    found = set(pending)
    for member in pending:
        pending += [other for other in dict.fromkeys(neighbours[member]) if other not in found]
        found.update(neighbours[member])
    return [member for member in pending if hasattr(member, "example")]
