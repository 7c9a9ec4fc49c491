"""Refuse a write into a tensor that another name would see in PyTorch, and would not in the graph.

A branch, a loop and a call pass on copies, where Python passes on the tensors themselves. So each tensor has origins:
those that it may be in PyTorch. A write to one tensor is lost if another with a common origin exists by then, and is
read later.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from deploykit.frontends.pytorch.capture.carrying.state import StateTensor
from deploykit.frontends.pytorch.capture.exporting import Capture
from deploykit.frontends.pytorch.capture.tracing.findings import Precaution, Refused
from deploykit.frontends.pytorch.events import Branch, Folded, Loop, MayAlias, ReadOnly, Receive, Region
from deploykit.frontends.pytorch.internals import storage_of
from deploykit.frontends.pytorch.translation.liveness import needed
from deploykit.frontends.pytorch.translation.program import Program, Step, Value


class _Point(NamedTuple):
    """Where a step runs."""

    time: int
    regions: tuple[Region, ...]  # those around it


class _Origin(NamedTuple):
    tensor: Any  # a root, the memory of one of the model's own, or the states that may be one tensor
    is_earlier: bool = False  # whether it is the one that an earlier iteration made


class _Origins(dict[Value, set[_Origin]]):
    def __init__(self, own: Callable[[Value], _Origin]) -> None:
        self._own = own

    def __missing__(self, value: Value) -> set[_Origin]:
        return self.setdefault(value, {self._own(value)})


def refuse_lost_writes(program: Program, capture: Capture) -> None:
    points = dict(_points(program, program.main, (), iter(range(1 << 62))))
    writes = [step for step in points if step.target]
    if not writes:
        return
    reads: dict[Value, list[Step]] = defaultdict(list)
    live = needed(program, capture, also=[step for step in points if isinstance(step.action, Folded)])
    for step in (step for step in points if step in live):
        for operand in step.operands:
            reads[operand.root].append(step)
    read_only = {step.operands[0].root: step.action.reason for step in points if isinstance(step.action, ReadOnly)}
    aliases = _Aliases(program, points)
    aliases.link_calls(capture.states, lasting=[*read_only, *(reads.keys() & program.constants.keys())])
    for write in writes:
        assert write.target
        if (root := write.target.root) in program.constants:
            raise Refused(
                f"{write.place.line or 'it'} writes into a tensor that outlives the call, and that no attribute or "
                "variable holds. Keep it in an attribute of the module."
            )
        for other, reason in read_only.items():
            if aliases.own_origin(other).tensor in {origin.tensor for origin in aliases.origins[root]}:
                raise Refused(f"{write.place.line or 'it'} writes into {reason}")
        for other, steps in reads.items():
            is_alias = other is not root and aliases.origins[other] & aliases.origins[root]
            if read := next((step for step in steps if is_alias and aliases.sees(step, other, write)), None):
                reader = f"{read.place.line} reads" if read.place.line else "is read"
                capture.recording.suggest(Precaution.TENSORS_APART)
                raise Refused(
                    f"{write.place.line or 'it'} writes into a tensor that on some paths, lengths or calls has a "
                    f"second name, which {reader} later. Write into a `.clone()` of it, and assign that to each name "
                    "that is to change."
                )


class _Aliases:
    def __init__(self, program: Program, points: dict[Step, _Point]) -> None:
        self._program, self._points = program, points
        self._born = {value: points[step] for step in points for value in step.results}
        self._received = {step.action.handle: step.results[0] for step in points if isinstance(step.action, Receive)}
        self._rivals: dict[Region, Region] = {}
        self._repeated: set[Region] = set()
        # Each copy, what it may be, and the loop whose own tensors are then earlier ones.
        self._links: list[tuple[Value, Value, Sequence[Region]]] = []
        for step in points:
            self._link_step(step)
        self.origins = _Origins(self.own_origin)
        self._close()

    def own_origin(self, value: Value) -> _Origin:
        constants = self._program.constants
        return _Origin(storage_of(constants[value].tensor) if value in constants else value)

    def link_calls(self, states: Sequence[StateTensor], lasting: Collection[Value]) -> None:
        """Two states may be one tensor if they start as one, or if a call can leave them so.

        Of all that a state may be, only those that are `lasting` matter to the next call.
        """
        kept = {self.own_origin(value).tensor for value in lasting}
        parameters = [self._received[state.parameter] for state in states]
        ends = [[self._program.sent[getattr(state, end)].root for state in states] for end in ("initial", "next")]
        while True:
            new: list[tuple[Value, _Origin]] = []
            for values in ends:
                holders: dict[_Origin, set[Value]] = defaultdict(set)
                for parameter, value in zip(parameters, values, strict=True):
                    for origin in self.origins[value]:
                        holders[origin].add(parameter)
                new += [(x, origin) for origin, some in holders.items() if origin.tensor in kept for x in some]
                new += [(x, _Origin(frozenset(some))) for some in holders.values() if len(some) > 1 for x in some]
            if all(origin in self.origins[parameter] for parameter, origin in new):
                return
            for parameter, origin in new:
                self.origins[parameter].add(origin)
            self._close()

    def sees(self, read: Step, value: Value, write: Step) -> bool:
        """Whether PyTorch would read there what was written."""
        reading, writing = self._points[read], self._points[write]
        if value in self._program.constants:  # it is there for the next call too
            return True
        born = self._born.get(value, _Point(-1, ()))
        around = [region for region in writing.regions if region in self._repeated and region not in born.regions]
        if any(region in reading.regions for region in around):
            return True
        is_apart = any(self._rivals.get(region) in reading.regions for region in writing.regions)
        return born.time < writing.time < reading.time and not is_apart

    def _link_step(self, step: Step) -> None:
        each: Any
        match step.action:
            case MayAlias():
                self._links += [(step.operands[0].root, other.root, ()) for other in step.operands[1:]]
            case Branch(then=then, otherwise=otherwise, merged=merged):
                self._rivals |= {then: otherwise, otherwise: then}
                for each in merged:
                    self._link(each.result, each.then)
                    self._link(each.result, each.otherwise)
            case Loop(first=first, later=later, carried=carried, collected=collected):
                self._repeated.add(later)
                for each in carried:
                    for end in (each.yielded.first, each.yielded.later):
                        self._link(each.parameter, end, [first, later])
                        self._link(each.result, end, [first, later])
                    if each.initial:
                        self._link(each.result if step.action.may_be_empty else None, each.initial)
                        self._link(each.parameter, each.initial)
                for stack in collected:
                    self._link(stack.result, stack.yielded.first, [first, later])
                    self._link(stack.result, stack.yielded.later, [first, later])
                    if stack.result in self._received:  # its rows exist from the first iteration on
                        self._born[self._received[stack.result]] = self._points[step]._replace(
                            time=self._points[step].time - 1
                        )

    def _link(self, copy: Any, sent: Any, own: Sequence[Region] = ()) -> None:
        if copy in self._received and sent in self._program.sent:
            self._links.append((self._received[copy], self._program.sent[sent].root, own))

    def _close(self) -> None:
        origins, is_growing = self.origins, True
        while is_growing:
            is_growing = False
            for copy, source, own in self._links:
                found = {self._as_earlier(origin, own) for origin in origins[source]}
                is_growing |= not found <= origins[copy]
                origins[copy] |= found

    def _as_earlier(self, origin: _Origin, own: Sequence[Region]) -> _Origin:
        born = self._born.get(origin.tensor)
        return origin._replace(is_earlier=True) if born and any(region in born.regions for region in own) else origin


def _points(
    program: Program, region: Region, outer: tuple[Region, ...], clock: Iterator[int]
) -> Iterator[tuple[Step, _Point]]:
    """A loop or a branch comes before its regions."""
    for step in program.regions[region]:
        yield step, _Point(next(clock), (*outer, region))
        for inner in program.regions_of(step.action):
            yield from _points(program, inner, (*outer, region), clock)
