"""Branches as If, and loops as Scan or Loop."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import onnx_ir as ir
import torch

from deploykit.frontends.pytorch.events import Bind, Branch, Carried, Handle, Loop, Region, Window
from deploykit.frontends.pytorch.translation import views
from deploykit.frontends.pytorch.translation.matching import first_values
from deploykit.frontends.pytorch.translation.program import Program, Step, Value
from deploykit.frontends.pytorch.translation.scope import Operand, Scope, numpy_type, onnx_type
from deploykit.graph.checks import checked
from deploykit.graph.edit import is_used, prune
from deploykit.symbolic import dims
from deploykit.symbolic.dims import Dim
from deploykit.symbolic.sizes import symbols

if TYPE_CHECKING:
    from deploykit.frontends.pytorch.translation.walk import Walk

Side = Callable[["Walk"], list[ir.Value]]


def branch(walk: "Walk", event: Branch) -> None:
    merged = [each for each in event.merged if each.result in walk.program.live]

    def side(region: Region, handles: list[Handle]) -> Side:
        def run(inner: "Walk") -> list[ir.Value]:
            inner.run(region)
            return [inner.handles[handle] for handle in handles]

        return run

    sides = side(event.then, [x.then for x in merged]), side(event.otherwise, [x.otherwise for x in merged])
    written = walk.program.written_in(event.then, event.otherwise)
    if merged or written:
        results = _either(walk, walk.handles[event.condition], sides, written)
        walk.handles.update(zip((each.result for each in merged), results, strict=True))


def loop(walk: "Walk", event: Loop) -> None:
    g, program = walk.scope, walk.program
    carried = [each for each in event.carried if each.result in program.live]
    collected = [each for each in event.collected if each.result in program.live]
    written = program.written_in(event.first, event.later)
    if not (carried or collected or written):
        return
    walk.run(event.before)

    def repeat(inner: "Walk") -> list[ir.Value]:
        return Body(inner, event).close(carried, collected)

    def skip(inner: "Walk") -> list[ir.Value]:
        firsts = [_initial(inner, event, each) for each in carried]
        return [*firsts, *(_zeros(inner, event, each.yielded.later, 0) for each in collected)]

    # ONNX Runtime cannot scan nothing, and what is moved out of a body must not run unless the body would.
    if event.may_be_empty:
        results = _either(walk, g.Greater(g.size(event.count), 0), (repeat, skip), written)
        for place, each in enumerate(collected if event.going is None else (), len(carried)):
            results[place] = g.reshaped(results[place], _even_if_empty(program, event, each.yielded.later, event.count))
    else:
        results = repeat(walk)
    handles = [each.result for each in carried] + [each.result for each in collected]
    walk.handles.update(zip(handles, results, strict=True))


def _either(walk: "Walk", condition: ir.Value, sides: Sequence[Side], written: list[Value]) -> list[ir.Value]:
    graphs, prefix = [], walk.scope.prefix
    for name, side in zip(("then", "else"), sides, strict=True):
        inner = walk.inner(walk.scope.subgraph(name))
        graphs.append(inner.scope.finish(*side(inner), *(inner.read(root).value for root in written)))
    walk.scope.prefix, count = prefix, len(graphs[0].outputs)
    results = list(walk.scope.If(condition, then_branch=graphs[0], else_branch=graphs[1], outputs=count))
    for root, value in zip(written, results[count - len(written) :], strict=True):
        walk.write(root, value)
    return results[: count - len(written)]


class _Scanned(NamedTuple):
    sequence: ir.Value
    axis: int
    backwards: bool


class _Rows(NamedTuple):
    """A tensor of which each iteration touches one row alone. It is scanned, and need not be carried."""

    whole: Value
    part: Window
    row: Value


class Body:
    """A loop that has at least one iteration."""

    def __init__(self, outer: "Walk", event: Loop) -> None:
        self._outer, self._event, self._program = outer, event, outer.program
        self._prefix, self._scope = outer.scope.prefix, outer.scope.subgraph("step", repeats=True)
        self._index = self._scope.scalars[event.index] = self._scope.input("index", np.int64, [])
        self._scanned: dict[_Scanned, ir.Value] = {}
        self._walk = outer.inner(self._scope)
        self._walk.loops.append((self, False))

    def row(self, x: Operand, part: Window, is_guarded: bool) -> ir.Value | None:
        """The window as an input of the body, if it moves through a tensor from outside at one row each iteration."""
        outer, (lowest, pace), count = self._outer.scope, self._sweep(part), self._event.count
        if not pace or not _is_visible(x.value, outer):
            return None
        size, sizes = x.shape[part.axis], self._program.sizes
        if is_guarded and not (sizes.is_nonnegative(lowest) and sizes.is_nonnegative(size - lowest - count)):
            return None
        whole = x.value if (lowest, count) == (0, size) else views.sliced(outer, x, part.axis, lowest, lowest + count)
        if doubts := [n for n in (lowest, size - lowest - count) if not sizes.is_nonnegative(n)]:
            # A slice stops at the ends, where an index fails.
            is_outside = outer.Less(outer.size(reduce(dims.least, doubts)), 0)
            whole = checked(outer, whole, numpy_type(x.dtype), is_outside)
        if (key := _Scanned(whole, part.axis, pace < 0)) not in self._scanned:
            self._scanned[key] = self._scope.input("row", onnx_type(x.dtype))
        return self._scanned[key] if part.length is None else self._scope.Unsqueeze(self._scanned[key], [part.axis])

    def close(self, carried: list[Carried], collected: list[Any]) -> list[ir.Value]:
        """The last carried values, then the stacks. What it writes to is brought up to date in the outer walk."""
        event, outer, g = self._event, self._outer, self._scope
        roots = self._program.written_in(event.first, event.later)
        rows = {root: found for root in roots if (found := self._rows_of(root))}
        held = [root for root in roots if root not in rows]
        parameters = [self._parameter(self._program.sent[each.yielded.later]) for each in carried]
        buffers = [self._parameter(root) for root in held]
        self._walk.handles.update(zip((each.parameter for each in carried), parameters, strict=True))
        firsts = [outer.read(root).value for root in held]
        undo = [self._enter_rows(each) for each in rows.values()]
        for root, buffer in zip(held, buffers, strict=True):
            self._walk.write(root, buffer)
        yields = [*filter(None, [event.going]), *(each.yielded for each in [*carried, *collected])]

        def iteration(is_first: bool) -> Side:
            def run(walk: "Walk") -> list[ir.Value]:
                walk.run(event.first if is_first else event.later)
                values = [walk.handles[each.first if is_first else each.later] for each in yields]
                return [*values, *(walk.read(x).value for x in [*held, *(each.row for each in rows.values())])]

            return run

        results, initials = self._iterations(iteration, carried, parameters)
        for each in undo:
            each()
        going, results = results[: bool(event.going)], results[bool(event.going) :]
        ends = np.cumsum([len(carried), len(collected), len(held)])
        nexts, steps, kept, new_rows = (results[a:b] for a, b in zip([0, *ends], [*ends, None], strict=True))
        filled = list(rows.values())
        new_rows = [
            x if each.part.length is None else g.Squeeze(x, [each.part.axis])
            for x, each in zip(new_rows, filled, strict=True)
        ]
        outputs = g.finish(*going, *nexts, *kept, *steps, *new_rows).outputs[len(going) :]
        likes = [*(self._program.sent[each.yielded.later] for each in carried), *held]
        likes += [self._program.sent[each.yielded.later] for each in collected]
        for value, like in zip(outputs, likes, strict=False):  # ONNX Runtime needs a rank, and may infer none
            if value.shape is None:
                value.dtype, value.shape = onnx_type(like.dtype), ir.Shape([None] * len(like.shape))
        prune(g.graph)
        layouts = [(0, False)] * len(steps) + [(each.part.axis, self._sweep(each.part)[1] < 0) for each in filled]
        outer.scope.prefix = self._prefix
        made = (self._loop if event.going else self._scan)([*parameters, *buffers], [*initials, *firsts], layouts)
        lasts, stacks = made[: len(carried) + len(held)], made[len(carried) + len(held) :]
        for root, value in zip(held, lasts[len(carried) :], strict=True):
            outer.write(root, value)
        for (whole, part, _), value in zip(filled, stacks[len(steps) :], strict=True):
            start = self._sweep(part)[0]
            outer.write(whole, views.spliced(outer.scope, outer.read(whole), part.axis, start, event.count, value))
        return [*lasts[: len(carried)], *stacks[: len(steps)]]

    def _iterations(
        self, iteration: Callable[[bool], Side], carried: list[Carried], parameters: list[ir.Value]
    ) -> tuple[list[ir.Value], list[ir.Value]]:
        """The body's results, and the carried values to start from."""
        event, outer, g = self._event, self._outer, self._scope
        forget, results = g.checkpoint(), iteration(False)(self._walk.inner(g))
        initials = [_initial(outer, event, each) for each in carried]
        is_unset = [each.initial is None and each.parameter in self._program.live for each in carried]
        if not event.first_differs and not any(is_unset):
            return results, initials
        # Often the first iteration is any other, with zeros for a state that was None.
        found = first_values(
            iteration(True)(self._walk.inner(g)), results, parameters, lambda x: _is_visible(x, outer.scope)
        )
        shapes = [_shape(self._program, event, each.yielded.later) for each in carried]
        if found is not None and all(
            _broadcasts(g.shapes.get(x, ()), shapes[parameters.index(at)]) for at, x in found.items()
        ):
            for place, (parameter, shape) in enumerate(zip(parameters, shapes, strict=True)):
                if (first := found.get(parameter)) is not None:
                    is_whole = g.shapes.get(first) == shape
                    initials[place] = first if is_whole else outer.scope.Expand(first, outer.scope.sizes(shape))
            return results, initials
        # Otherwise both kinds run each time, outside the If, where passes can hoist and fuse their parts.
        if self._may_fail_out_of_turn(carried):
            forget()
        return _either(self._walk, g.Equal(self._index, 0), (iteration(True), iteration(False)), []), initials

    def _may_fail_out_of_turn(self, carried: list[Carried]) -> bool:
        """As a later iteration may on the zeros that stand in for the first one's values."""
        program, g, kinds = self._program, self._outer.scope, (self._event.first, self._event.later)
        firsts, laters = (list(filter(program.is_live, program.steps_in(x))) for x in kinds)
        made = {x for step in firsts + laters for x in step.results if x not in program.constants}
        shared = {step.place.line for step in firsts} & {step.place.line for step in laters}

        def may_fail(step: Step) -> bool:
            if isinstance(part := step.action, Window):
                room = step.operands[0].shape[part.axis] - part.start - (1 if part.length is None else part.length)
                is_row = self._sweep(part) == (0, 1) and step.operands[0].shape[part.axis] == self._event.count
                return not is_row and min(dims.low(part.start), dims.low(room)) < 0
            if isinstance(part, Loop) or (isinstance(part, Bind) and not isinstance(part.number, torch.SymBool)):
                return True
            # An integer may be an index or a divisor, and a size that is worked out in here may be negative.
            integers = [x.root for x in step.operands if not x.dtype.is_floating_point and x.dtype != torch.bool]
            sizes = symbols(*(size for x in step.results for size in x.shape))
            may_be_empty = any(dims.low(size) < 1 for x in step.results for size in x.shape)
            is_doubtful = step.place.line not in shared and (bool(integers) or may_be_empty)
            return is_doubtful or not made.isdisjoint(integers) or not sizes <= {*g.vectors, *g.scalars}

        has_indices = any(not program.sent[each.yielded.later].dtype.is_floating_point for each in carried)
        return has_indices or any(map(may_fail, firsts + laters))

    def _scan(self, parameters: list[ir.Value], firsts: list[ir.Value], layouts: list[Any]) -> list[ir.Value]:
        g, body = self._outer.scope, self._scope.graph
        rows = {row: key for key, row in self._scanned.items() if is_used(row)}
        if is_used(self._index) or not rows:
            rows[self._index] = _Scanned(g.Range(0, g.size(self._event.count), 1), 0, False)
        body.inputs[:], scanned = [*parameters, *rows], list(rows.values())
        return list(
            g.Scan(
                *firsts,
                *(each.sequence for each in scanned),
                body=body,
                outputs=len(body.outputs),
                num_scan_inputs=len(scanned),
                scan_input_axes=[each.axis for each in scanned],
                scan_input_directions=[int(each.backwards) for each in scanned],
                scan_output_axes=[axis for axis, _ in layouts] or None,
                scan_output_directions=[int(backwards) for _, backwards in layouts] or None,
            )
        )

    def _loop(self, parameters: list[ir.Value], firsts: list[ir.Value], layouts: list[Any]) -> list[ir.Value]:
        g, body, count = self._outer.scope, self._scope.graph, self._event.count
        body.inputs[:] = [self._index, self._scope.input("going", np.bool_, []), *parameters]
        is_endless = dims.UNBOUNDED in map(abs, dims.terms_of(count).values())
        most = None if is_endless else g.size(count)
        results = list(g.Loop(most, True, *firsts, body=body, outputs=len(body.outputs) - 1))
        for result, parameter in zip(results, parameters, strict=False):  # ONNX infers no rank, which a Scan needs
            result.type, result.shape = parameter.type, parameter.shape
        return results

    def _parameter(self, like: Value) -> ir.Value:
        return self._scope.input("carried", onnx_type(like.dtype), [None] * len(like.shape))

    def _sweep(self, part: Window) -> tuple[Dim, int]:
        """The lowest position of a row that moves by one each time, and which way it moves. That is 0 for any other."""
        index, g = self._event.index, self._outer.scope
        pace, first = dims.stride(part.start, index), dims.substitute(part.start, {index: 0})
        is_outer = all(x in g.vectors or x in g.scalars for x in dims.atoms_of(first) if isinstance(x, dims.Symbol))
        if self._event.going or part.length not in (None, 1) or pace not in (1, -1) or not is_outer:
            return 0, 0
        return (first, 1) if pace == 1 else (first - self._event.count + 1, -1)

    def _rows_of(self, root: Value) -> _Rows | None:
        steps = list(self._program.steps_in(self._event.first, self._event.later))
        made = {value for step in steps for value in step.results}
        touches = [
            (x, step)
            for step in filter(self._program.is_live, steps)
            for x in step.operands
            if x.root is root and (x not in made or x is root) and not (step.results and step.results[0].plain is x)
        ]
        (whole, step), sizes = touches[0], self._program.sizes
        if not isinstance(part := step.action, Window) or any(
            x is not whole or each.action != part for x, each in touches
        ):
            return None
        lowest, pace = self._sweep(part)
        is_within = sizes.is_nonnegative(lowest) and sizes.is_nonnegative(
            whole.shape[part.axis] - lowest - self._event.count
        )
        return _Rows(whole, part, replace(step.results[0], step=None, base=None)) if pace and is_within else None

    def _enter_rows(self, rows: _Rows) -> Callable[[], None]:
        """Each of those windows becomes a name of the row, until the result is called."""
        inside = self._program.steps_in(self._event.first, self._event.later)
        steps = [step for step in inside if step.action == rows.part and step.operands[0] is rows.whole]
        first = self.row(self._outer.read(rows.whole), rows.part, False)
        assert first is not None
        rows.row.is_written = True
        self._walk.write(rows.row, first)
        for step in steps:
            step.results[0].base, step.results[0].step = rows.row, None

        def undo() -> None:
            for step in steps:
                step.results[0].base, step.results[0].step = rows.whole, step

        return undo


def _is_visible(value: ir.Value, scope: Scope | None) -> bool:
    return scope is not None and (value.graph is scope.graph or _is_visible(value, scope.outer))


def _broadcasts(shape: Sequence[Dim], to: Sequence[Dim]) -> bool:
    return len(shape) <= len(to) and all(m in (1, n) for m, n in zip(shape[::-1], to[::-1], strict=False))


def _shape(program: Program, event: Loop, handle: Handle) -> tuple[Dim, ...]:
    return tuple(dims.substitute(size, {event.index: 0}) for size in program.sent[handle].shape)


def _even_if_empty(program: Program, event: Loop, like: Handle, *leading: Dim) -> tuple[Dim, ...]:
    """A size's formula may count on there being an iteration."""
    return *leading, *(dims.most(size, 0) if event.may_be_empty else size for size in _shape(program, event, like))


def _zeros(walk: "Walk", event: Loop, like: Handle, *leading: Dim) -> ir.Value:
    return walk.scope.filled(_even_if_empty(walk.program, event, like, *leading), 0, walk.program.sent[like].dtype)


def _initial(walk: "Walk", event: Loop, carried: Carried) -> ir.Value:
    return walk.handles[carried.initial] if carried.initial else _zeros(walk, event, carried.yielded.later)
