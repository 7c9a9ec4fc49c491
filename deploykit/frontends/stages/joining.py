"""Make one stage of two, in the graph and in the source alike."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from deploykit.errors import DeploykitError
from deploykit.frontends.source import Source
from deploykit.frontends.stages.stage import Stage, describe, inline, runs
from deploykit.graph.build import Builder, Names, all_values, make_names_unique
from deploykit.graph.edit import by_name, prune
from deploykit.graph.facts import Facts
from deploykit.graph.metadata import Metadata
from deploykit.graph.reference import Run
from deploykit.graph.shapes import DeclaredDim, dims, rename_sizes, size_names
from deploykit.passes.opsets import copy_at_opset
from deploykit.samples import Arrays


def joined(first: Stage, second: Stage, stream: str | None = None) -> Stage:
    """The second's other inputs take the first's inputs and outputs of the same names, or else become the whole's.

    Where the second needs a fixed size, a dynamic dimension of the first's gets that number, unless it is `stream`.
    """
    opset = max(stage.model.opset_imports[""] for stage in (first, second))
    first, second = (replace(stage, model=copy_at_opset(stage.model, opset)) for stage in (first, second))
    model, graph, later, shared = first.model, first.model.graph, second.model.graph, first.values
    inputs = by_name(later.inputs)
    links = {name: name for name in inputs if name in shared and name not in second.state}
    links[second.input] = first.output
    _agree_on_sizes(model, second.model, {inputs[own]: shared[name] for own, name in links.items()}, stream)

    first_inputs = [str(value.name) for value in graph.inputs]
    earlier = [value for value in graph.outputs if value.name not in links.values()]
    kept_outputs = [str(value.name) for value in earlier]
    names, renamed = Names([*first_inputs, *kept_outputs]), dict[str, str]()
    for value in dict.fromkeys([*(inputs[name] for name in inputs if name not in links), *later.outputs]):
        own = str(value.name)
        renamed[own] = names.fresh(first.output if second.keeps_name and own == second.output else own)
    state = first.state | {renamed[name]: renamed[output] for name, output in second.state.items()}
    graph.outputs.clear()
    _rename(graph, later, renamed)
    results = [*inline(Builder(graph), later, {inputs[own]: shared[name] for own, name in links.items()}), *earlier]
    graph.outputs.extend(sorted(results, key=lambda value: value.name in state.values()))
    model.ir_version = max(model.ir_version, second.model.ir_version)
    Metadata.update(model, state=state, limits=Metadata.of(second.model).limits | Metadata.of(model).limits)
    _tidy(model)

    def start(precise: bool) -> Run:
        run_first, run_second = first.start(precise), second.start(precise)

        def run(feeds: Arrays) -> Arrays:
            known = feeds | run_first({name: feeds[name] for name in first_inputs if name in feeds})
            given = {own: feeds[renamed[own]] for own in inputs if own not in links and renamed[own] in feeds}
            made = run_second(given | {own: known[name] for own, name in links.items()})
            return _renamed(made, renamed) | {name: known[name] for name in kept_outputs if name in known}

        return run

    def weight(name: str) -> np.ndarray | None:
        return second.source.weight(name) if (found := first.source.weight(name)) is None else found

    one, other = first.source, second.source
    source = Source(
        model=model,
        recipe=one.recipe.model_copy(update={"state": state}),
        example=_renamed(other.example, renamed) | one.example,
        weight=weight,
        names=[*one.names, *other.names],
        quantized=one.quantized or other.quantized,
        kept=(*one.kept, *(renamed[name] for name in other.kept)),
        **runs(start, first, second),
    )
    return Stage(model, source, first.input, renamed[second.output], first.seen | _renamed(second.seen, renamed))


def _rename(first: ir.Graph, second: ir.Graph, renamed: Mapping[str, str]) -> None:
    """Give the second's inputs and outputs their new names. All else that has one of those gives way."""
    edges = {value: renamed[str(value.name)] for value in (*second.inputs, *second.outputs) if value.name in renamed}
    values = [*all_values(first), *all_values(second)]
    names = Names(value.name for value in values)
    for value in values:
        if value in edges or value.name in renamed.values():
            value.name = names.fresh(f"{value.name}/inner")
    for value, name in edges.items():
        value.name = name


def _renamed(arrays: Arrays, names: Mapping[str, str]) -> Arrays:
    return {names[name]: array for name, array in arrays.items() if name in names}


def _agree_on_sizes(first: ir.Model, second: ir.Model, links: Mapping[ir.Value, ir.Value], stream: str | None) -> None:
    fixed: dict[DeclaredDim, DeclaredDim] = {}
    for taken, given in links.items():
        pairs = list(zip(dims(given), dims(taken), strict=False))
        unequal = [(ours, theirs) for ours, theirs in pairs if isinstance(theirs, int) and ours != theirs]
        is_free = all(isinstance(ours, str) and ours != stream for ours, _ in unequal)
        if given.dtype != taken.dtype or len(dims(given)) != len(dims(taken)) or not is_free:
            raise _misfit(given, taken, unequal)
        fixed.update(unequal)
    rename_sizes(first, fixed)
    # A name means the same in both only where a link says so, or where the second has an input of its own.
    bound = {
        theirs: ours for taken, given in links.items() for ours, theirs in zip(dims(given), dims(taken), strict=True)
    }
    own = {dim for value in second.graph.inputs if value not in links for dim in dims(value)}
    names = Names(size_names(first))
    rename_sizes(
        second,
        {dim: bound[dim] or (names.fresh(dim) if dim in own else None) for dim in bound if isinstance(dim, str)},
    )


def _misfit(given: ir.Value, taken: ir.Value, unequal: list[tuple[DeclaredDim, int]]) -> DeploykitError:
    if len(dims(given)) != len(dims(taken)) or any(size > 1 and size in dims(given) for _, size in unequal):
        advice = "Arrange the axes with a stage between them or, after `features`, with its `layout`."
    elif any(not isinstance(dim, int) for dim, _ in unequal):
        advice = "Give the library's input a fixed size in [shape], or slide along it with `window`."
    else:
        advice = "Change one of the two, or put a stage between them that converts it."
    return DeploykitError(
        f"its input {taken.name!r} is {describe(taken)}, and the stage before it gives {describe(given)}. {advice}"
    )


def _tidy(model: ir.Model) -> None:
    """The outputs' sizes are those that follow from the inputs, where that can be told."""
    make_names_unique(model.graph)
    prune(model.graph)
    for node in model.graph.all_nodes():
        for value in node.outputs:
            value.shape = value.shape if value in model.graph.outputs else None
    facts = Facts(model)
    names: dict[object, DeclaredDim] = {symbol: name for name, symbol in facts.named.items()}
    for value in model.graph.outputs:
        if len(shape := facts[value].shape or ()) == len(declared := dims(value)):
            pairs = zip(shape, declared, strict=True)
            value.shape = ir.Shape([size if isinstance(size, int) else names.get(size, dim) for size, dim in pairs])
