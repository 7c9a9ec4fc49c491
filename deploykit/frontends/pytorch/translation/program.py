"""A captured program as steps in regions, with what is a view of what."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from deploykit.frontends.pytorch.capture.exporting import Capture
from deploykit.frontends.pytorch.capture.tracing.findings import Refused
from deploykit.frontends.pytorch.capture.tracing.logic import kind
from deploykit.frontends.pytorch.capture.tracing.recording import MARK
from deploykit.frontends.pytorch.events import (
    Branch,
    Constant,
    Loop,
    Place,
    Region,
    Send,
    Unavailable,
    Unreadable,
    Window,
)
from deploykit.frontends.pytorch.internals import (
    TorchDispatchMode,
    answering,
    decomposition_of,
    out_of_place,
    schema_of,
    static_value,
    tree_leaves,
    tree_map_only,
)
from deploykit.frontends.pytorch.translation.floats import python_floats
from deploykit.frontends.pytorch.translation.liveness import needed
from deploykit.symbolic.sizes import Shape


@dataclass(eq=False)
class Value:
    """A tensor of the program. What it holds changes when a step writes to it, or to another view of its root."""

    example: Tensor  # torch.export's, which has no data
    shape: Shape
    step: "Step | None" = None
    base: "Value | None" = None  # what it is a view of. With no step, it is only another name for that
    is_written: bool = False
    holds_python_floats: bool = False

    @property
    def dtype(self) -> torch.dtype:
        """In the graph, where every float of the model's own is a float32."""
        is_narrowed = self.example.dtype.is_floating_point and not self.holds_python_floats
        return torch.float32 if is_narrowed else self.example.dtype

    @property
    def plain(self) -> "Value":
        return self.base.plain if self.base and not self.step else self

    @property
    def root(self) -> "Value":
        return self.base.root if self.base else self


@dataclass(eq=False)
class Step:
    action: Any  # an ATen operator, or an event
    arguments: dict[str, Any]
    place: Place
    results: list[Value] = field(default_factory=list)
    target: Value | None = None  # what it writes to

    @property
    def operands(self) -> list[Value]:
        return [x.plain for x in tree_leaves(self.arguments) if isinstance(x, Value)]


class Program:
    def __init__(self, capture: Capture) -> None:
        self.sizes, self.main = capture.recording.sizes, capture.recording.main
        self.regions: dict[Region, list[Step]] = defaultdict(list)
        self.sent: dict[Any, Value] = {}  # by handle
        self.constants: dict[Value, Constant] = {}
        self._read(capture)
        if capture.failed:  # the first check may have been added to a loop that was already in the program
            made = self.sent[capture.failed].root.step
            self.regions[self.main].sort(key=lambda step: step is not made)
        for value in python_floats(self, capture):
            value.holds_python_floats = True
        self.live = needed(self, capture)
        self._refuse_unavailable()

    @staticmethod
    def regions_of(action: Any) -> tuple[Region, ...]:
        if isinstance(action, Branch):
            return action.then, action.otherwise
        return (action.before, action.first, action.later) if isinstance(action, Loop) else ()

    @staticmethod
    def region_of(step: Step) -> Region:
        region = step.place.region
        while region.inlined_in:
            region = region.inlined_in
        return region

    def steps_in(self, *regions: Region) -> Iterator[Step]:
        """Those of their loops and branches too."""
        for step in (step for region in regions for step in self.regions[region]):
            yield step
            yield from self.steps_in(*self.regions_of(step.action))

    def written_in(self, *regions: Region) -> list[Value]:
        """The roots that they write to and have not made."""
        steps = list(self.steps_in(*regions))
        made = {value for step in steps for value in step.results if value not in self.constants}
        roots = dict.fromkeys(step.target.root for step in steps if step.target and self.is_live(step))
        return [root for root in roots if root not in made]

    def is_live(self, step: Step) -> bool:
        return step in self.live

    def decomposed(self, step: Step) -> tuple[list[Step], list[Value]] | None:
        """As PyTorch writes an operator with simpler ones: those steps, and the values that hold the results."""
        values = {id(value.example): value for value in step.operands}
        args, kwargs = positional(step.action, tree_map_only(Value, lambda x: x.plain.example, step.arguments))
        wanted = [x.example for x in ([step.target] if step.target else step.results)]
        try:
            function = decomposition_of(out_of_place(step.action) if step.target else step.action)
            answers = answering(_unless_it_fixes_a_size, lambda _: NotImplemented)
            with wanted[0].fake_mode, torch.inference_mode(), answers, _Calls() as calls:
                results = [calls.now(x) for x in tree_leaves(function(*args, **kwargs)) if isinstance(x, Tensor)]
        except Exception:  # such as one that needs a tensor's values
            return None
        outlines = [[(x.dim(), x.dtype) for x in each] for each in (results, wanted)]
        if outlines[0] != outlines[1] or any(action is step.action for action, *_ in calls.made):
            return None

        def held(x: Tensor) -> Value:
            return values[id(x)]

        steps, is_wide = [], any(x.holds_python_floats for x in (*step.operands, *step.results))
        for action, args, kwargs, made in calls.made:
            given = tree_map_only(Tensor, held, (args, kwargs))
            steps.append(inner := self._step(action, _named(action, *given), step.place))
            values.update(zip(map(id, made), self._results(inner, made), strict=True))
            for result in inner.results:
                result.holds_python_floats = result.example.dtype == torch.float64 and is_wide
        return steps, list(map(held, results))

    def _read(self, capture: Capture) -> None:
        exported, place = capture.program, Place(self.main, "", "")
        lifted = exported.graph_signature.inputs_to_lifted_tensor_constants
        known: dict[Any, Any] = {}
        for node in exported.graph.nodes:
            example = node.meta.get("val")
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), lambda x: known.get(x, x.meta.get("val")))
            made = [x for x in tree_leaves(example) if isinstance(x, Tensor)]
            if node.target is operator.getitem and node.args[0] in known:
                known[node] = args[0][args[1]]
                continue
            steps = []
            if node.target is MARK:
                operands = iter(args[1])
                for event, count in capture.recording.events[args[0]]:
                    if isinstance(event, Place):
                        place = event
                    else:
                        steps.append(Step(event, {"operands": list(itertools.islice(operands, count))}, place))
            elif node.op == "placeholder" and node.name in lifted:
                steps = [Step(Constant(exported.constants[lifted[node.name]], "constant"), {}, place)]
            elif made and schema_of(node.target):  # numbers carry their own formulas
                steps = [self._step(node.target, _named(node.target, args, kwargs), place)]
            if made and steps:
                results = self._results(steps[-1], made)
                known[node] = tree_map_only(Tensor, partial(_next, iter(results)), example)
            for step in steps:
                self.regions[self.region_of(step)].append(step)
                if isinstance(step.action, Send):
                    self.sent[step.action.handle] = step.operands[0]
                elif isinstance(step.action, Constant):
                    self.constants[step.results[0]] = step.action

    def _step(self, action: Any, arguments: dict[str, Any], place: Place) -> Step:
        step = Step(action, arguments, place)
        written = [x.name for x in schema_of(action).arguments if x.alias_info and x.alias_info.is_write]
        if sum(arguments[name] is not None for name in written) > 1:
            raise Refused(f"{place.line or 'it'} writes to several tensors in one call. Use what the call returns.")
        if written and isinstance(arguments[written[0]], Value) and torch.Tag.inplace_view not in action.tags:
            step.target = arguments[written[0]]
            step.target.root.is_written = True
        return step

    def _results(self, step: Step, examples: list[Tensor]) -> list[Value]:
        if step.target:
            return [step.target]
        step.results = [Value(example, self.sizes.shape(example), step) for example in examples]
        for first, result in itertools.product(step.operands[:1], step.results):
            is_view = result.example.untyped_storage() is first.example.untyped_storage()
            result.base = first if is_view or isinstance(step.action, Window) else None
            # Such as `x.float()`. torch.export then names x by this step, even outside the step's region.
            if is_view and self._layout(result.example) == self._layout(first.example):
                result.step = None
        return step.results

    def _layout(self, x: Tensor) -> Any:
        return x.dtype, *(self.sizes.dim(number) for number in (*x.shape, *x.stride(), x.storage_offset()))

    def _refuse_unavailable(self) -> None:
        steps = list(filter(self.is_live, self.steps_in(self.main)))
        read = {x.root: step for step in steps for x in step.operands}
        for mark in (step for step in self.steps_in(self.main) if isinstance(step.action, Unreadable)):
            if reader := read.get(mark.operands[0].root):
                raise Refused(f"{reader.place.line or 'it'} reads {mark.action.reason}")
        for source in (step for step in steps if isinstance(step.action, Unavailable)):
            tainted, line = set(source.results), ""
            for step in (step for step in steps if tainted.intersection(step.operands)):
                tainted.update(step.results)
                line = line or step.place.line
            raise Refused(f"{line or 'it'} uses {source.action.reason}")


def _unless_it_fixes_a_size(node: Any, harmless: Any) -> Any:
    """Steps that count on the example's size would be wrong at any other."""
    formula = node.expr
    if harmless is None and formula.free_symbols and static_value(node) is None:
        is_equal = kind(formula) == ("Equality" if node.hint else "Unequality")
        if not node.is_bool() or (is_equal and formula.rhs.is_Integer and formula.rhs > 1):
            raise ValueError(f"{formula} has no fixed value")
    return NotImplemented


def _next(results: Iterator[Value], example: Tensor) -> Value:
    return next(results)


def _named(action: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    parameters = schema_of(action).arguments
    given = dict(zip((x.name for x in parameters), args, strict=False)) | dict(kwargs)
    return {x.name: given.get(x.name, x.default_value) for x in parameters}


def positional(action: Any, arguments: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    parameters = schema_of(action).arguments
    keywords = {x.name: arguments[x.name] for x in parameters if x.kwarg_only and arguments[x.name] != x.default_value}
    return [arguments[x.name] for x in parameters if not x.kwarg_only], keywords


class _Calls(TorchDispatchMode):
    """It notes each tensor as it is then, since an operator such as `squeeze_` may change its shape later."""

    def __init__(self) -> None:
        super().__init__()
        self.made: list[tuple[Any, Any, dict[str, Any], list[Tensor]]] = []
        self._latest: dict[int, tuple[Tensor, Tensor]] = {}

    def now(self, x: Tensor) -> Tensor:
        return self._latest.get(id(x), (x, x))[1]

    def __torch_dispatch__(self, action: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = tree_map_only(Tensor, self.now, (args, kwargs or {}))
        results = action(*args, **kwargs or {})
        if tensors := [x for x in tree_leaves(results) if isinstance(x, Tensor)]:
            self._latest |= {id(x): (x, torch.ops.aten.alias(x)) for x in tensors}
            self.made.append((action, given[0], given[1], list(map(self.now, tensors))))
        return results
