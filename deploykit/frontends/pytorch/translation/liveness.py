"""What a program's results depend on. A state that is not among it is no state."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from deploykit.frontends.pytorch.capture.exporting import Capture
from deploykit.frontends.pytorch.events import Bind, Branch, Constant, Loop, Number, Receive, Region, Send, Window
from deploykit.frontends.pytorch.internals import tree_leaves
from deploykit.frontends.pytorch.variables import SYMBOLIC
from deploykit.symbolic.sizes import symbols

if TYPE_CHECKING:
    from deploykit.frontends.pytorch.translation.program import Program, Step


def needed(program: "Program", capture: Capture, also: Iterable["Step"] = ()) -> set[Any]:
    """The steps, values, handles and symbols of PyTorch's."""
    needs: dict[Any, list[Any]] = defaultdict(list)
    for state in capture.states:
        needs[state.parameter].append(state.next)
    owners: dict[Region, Any] = {}
    for step in program.steps_in(program.main):
        _note(program, step, needs)
        owners |= dict.fromkeys(program.regions_of(step.action), step)
        needs[step] += [] if isinstance(step.action, Constant) else [owners.get(program.region_of(step))]
    pending: list[Any] = [*capture.outputs, capture.failed, *also]
    found = set()
    while pending:
        if (thing := pending.pop()) not in found:
            found.add(thing)
            pending += needs[thing]
    return found


def _note(program: "Program", step: "Step", needs: dict[Any, list[Any]]) -> None:
    def of_sizes(sizes: Iterable[Any]) -> list[Any]:
        known = program.sizes.expressions
        found = symbols(*(size for size in sizes if size is not None))
        return [symbol for each in found if each in known for symbol in known[each].free_symbols]

    numbers = [x.node.expr for x in tree_leaves(step.arguments) if isinstance(x, SYMBOLIC)]
    shapes = of_sizes(size for value in step.results for size in value.shape)
    needs[step] += [*step.operands, *(x.root for x in step.operands), *(s for x in numbers for s in x.free_symbols)]
    for value in [step.target.root] if step.target else step.results:
        needs[value].append(step)
    for symbol in shapes:  # the first to have a size that is no number's has made it, as `nonzero` does
        needs[step].append(symbol)
        needs[symbol] = needs[symbol] or [step]
    each: Any
    match step.action:
        case Send(handle):
            needs[handle].append(step)
        case Receive(handle):
            needs[step].append(handle)
        case Number(formula):
            needs[step] += getattr(formula, "free_symbols", ())
        case Bind(number):
            needs.update({symbol: [step] for symbol in number.node.expr.free_symbols})
        case Window(start=start, length=length, written=written):
            needs[step] += of_sizes([start, length, *(written or ())])
        case Branch(condition, merged=merged):
            needs[step].append(condition)
            for each in merged:
                needs[each.result] += [step, each.then, each.otherwise]
        case Loop(count=count, going=going, carried=carried, collected=collected):
            needs[step] += [*of_sizes([count]), *([going.first, going.later] if going else [])]
            for each in [*carried, *collected]:
                needs[each.result] += [step, each.yielded.first, each.yielded.later]
            for each in carried:
                needs[each.parameter].append(each.result)
                needs[each.result].append(each.initial)
