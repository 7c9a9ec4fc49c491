"""The user's step model: check it against the recipe, then place it in a loop."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from deploykit.decoding.interface import describe, find, free_axes, infer_afresh, size_along
from deploykit.errors import DeploykitError
from deploykit.graph.bodies import Vmap, hoist, split_joined_products
from deploykit.graph.build import Builder, all_values, new_model_like
from deploykit.graph.edit import prune
from deploykit.graph.facts import Facts
from deploykit.graph.loops import LoopBuilder
from deploykit.graph.shapes import dims, may_match


class StepModel:
    """Takes `model` apart. Each iteration gives it a new `source`, and reads `result` and the next states.

    Its `covariates` are new in each iteration too, and its other inputs stay the same.
    """

    def __init__(
        self,
        model: ir.Model,
        source: ir.Value,
        result: ir.Value,
        state: dict[str, str],
        covariates: Sequence[ir.Value] = (),
    ) -> None:
        self._model, graph = model, model.graph
        self.source, self.result, self._covariates = source, result, covariates
        self.states = {
            find(graph.inputs, name, "state", "input of the step"): find(
                graph.outputs, output, "state", "output of the step"
            )
            for name, output in state.items()
        }
        if source in self.states:
            raise DeploykitError(f"[decode] feeds {source.name!r} itself, so it is no state. Remove it from `state`.")
        self.others = [value for value in graph.inputs if value not in (source, *self.states, *covariates)]
        # What the step's other inputs, and its states at first, are in the composed model.
        self.given: dict[ir.Value, ir.Value] = {}
        self.batch_name = self._batch_name()

    def _batch_name(self) -> str | None:
        """The source's free size that the states share. Some exporters name each axis apart: then it is the first."""
        free = [str(dims(self.source)[axis]) for axis in free_axes(self.source)]
        witnesses = list(self.states) or self.others
        if shared := [name for name in free if any(name in dims(value) for value in witnesses)]:
            return shared[0]
        return free[0] if free and all(map(free_axes, witnesses)) else None

    def batch_axis(self, value: ir.Value) -> int | None:
        """Where one of the step's inputs holds a dynamic batch, if that can be told."""
        if self.batch_name is None:
            return None
        axes = [axis for axis, dim in enumerate(dims(value)) if dim == self.batch_name] or free_axes(value)
        return axes[0] if len(axes) == 1 else None

    def infer_shapes(self) -> None:
        """Call this once the source has the shape that one iteration gives it."""
        infer_afresh(self._model)
        for state, update in self.states.items():
            if state.dtype != update.dtype or not may_match(state, update):
                raise DeploykitError(
                    f"[decode] state: {describe(update)} {update.dtype} cannot feed {describe(state)} {state.dtype}. "
                    "Pair each state with its own next value, which must keep its type and shape."
                )

    def surround(self) -> tuple[ir.Model, Builder]:
        """A new model for a step that has no encoder. The step's other inputs become its own."""
        model = new_model_like(self._model)
        model.graph.inputs.extend(ir.val(value.name, value.dtype, value.shape) for value in self.others)
        self.given.update(zip(self.others, model.graph.inputs, strict=True))
        return model, Builder(model.graph, "decode/")

    def start_states(self, b: Builder, batch: ir.Value) -> None:
        """A state that nothing feeds starts at zero."""
        sizes = {dim: (value, axis) for own, value in self.given.items() for axis, dim in enumerate(dims(own))}
        for state in self.states:
            if state in self.given:
                continue
            shape: list[ir.Value | list[int]] = []
            for axis, dim in enumerate(dims(state)):
                if isinstance(dim, int):
                    shape.append([dim])
                elif axis == self.batch_axis(state):
                    shape.append(batch)
                elif dim in sizes:
                    shape.append(size_along(b, *sizes[dim]))
                else:
                    raise DeploykitError(
                        f"[decode] state: nothing tells the size {dim!r} of {describe(state)} before the first step. "
                        "Feed the state, or make that size a number."
                    )
            assert state.dtype is not None
            zero = np.zeros((), state.dtype.numpy())
            self.given[state] = b.Expand(zero, b.Concat(*shape, axis=0)) if shape else b.constant(zero)

    def run(self, loop: LoopBuilder, source: ir.Value, covariates: Sequence[ir.Value] = ()) -> ir.Value:
        """Place the step in the loop, carry its states, and give its result."""
        for carried, update in self.place(loop, source).items():
            loop.update(carried, update)
        for own, given in zip(self._covariates, covariates, strict=True):
            own.replace_all_uses_with(given)
        return self.result

    def place(self, loop: LoopBuilder, source: ir.Value) -> dict[ir.Value, ir.Value]:
        """As `run`, for a caller that updates the loop's variables itself. Gives each one's next value."""
        updates = {}
        nodes, _ = self._hoist(loop.outer)
        self.source.replace_all_uses_with(source)
        for state, update in self.states.items():
            carried = loop.carry(str(state.name), self.given[state], state.dtype)
            state.replace_all_uses_with(carried)
            updates[carried] = update
        loop.body.graph.extend(nodes)
        return updates

    def run_beams(
        self, loop: LoopBuilder, source: ir.Value, beams: int
    ) -> tuple[ir.Value, list[tuple[ir.Value, ir.Value]]]:
        """The same with a leading axis of beams. The caller reorders the states: it gets (carried, next) for each."""
        nodes, facts = self._hoist(loop.outer)
        batched = {self.source: source}
        for state in self.states:
            first = loop.outer.Expand(self.given[state], [beams] + [1] * len(dims(state)))
            batched[state] = loop.carry(str(state.name), first, state.dtype)
        vmap = Vmap(loop.body, facts, batched, beams)
        for node in nodes:
            vmap.add(node)
        states = [(batched[state], vmap.for_all(update)) for state, update in self.states.items()]
        return vmap.for_all(self.result), states

    def _hoist(self, b: Builder) -> tuple[list[ir.Node], Facts]:
        """Move the weights, and work that is the same in every iteration, ahead of the loop. The rest is returned."""
        graph, sources = self._model.graph, [self.source, *self.states, *self._covariates]
        # The results get nodes of their own, which outlive any rewrite and any replacement of an input.
        self.result, *updates = outputs = list(map(Builder(graph).Identity, (self.result, *self.states.values())))
        self.states = dict(zip(self.states, updates, strict=True))
        graph.outputs[:] = outputs
        split_joined_products(Builder(graph), graph, sources, Facts(self._model))
        prune(graph)
        facts = infer_afresh(self._model)
        graph.outputs.clear()

        weights = list(graph.initializers.values())
        graph.initializers.clear()
        named: list[ir.Value | ir.Node] = [*weights, *all_values(graph), *graph.all_nodes()]
        for thing in named:
            if thing.name and thing not in graph.inputs:
                thing.name = b.names.fresh(f"step/{thing.name}")
        for weight in weights:
            b.graph.register_initializer(weight)
        for value in self.others:
            facts[self.given[value]] = facts[value]
            value.replace_all_uses_with(self.given[value])
        for state in self.states:
            for node, index in tuple(state.uses()):
                if node.op_type == "Shape":  # a state keeps its first shape
                    node.replace_input_with(index, self.given[state])
        return hoist(graph, sources, b.graph), facts
