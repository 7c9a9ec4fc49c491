"""A PyTorch method as a source."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from deploykit.errors import DeploykitError
from deploykit.frontends.interface import check_names, named_array
from deploykit.frontends.probes import CannotRun, Probe, Prober, source_limits
from deploykit.frontends.pytorch.binding import signature_of
from deploykit.frontends.pytorch.calling import Call, are_close
from deploykit.frontends.pytorch.capture.exporting import Request
from deploykit.frontends.pytorch.first_calls import is_call_on_zeros, refuse_other_defaults
from deploykit.frontends.pytorch.graphs import graph_of, next_name
from deploykit.frontends.pytorch.inputs import (
    absent_states,
    described,
    examples_of,
    padded_tuples,
    takes_one_row,
    with_time_axis,
)
from deploykit.frontends.pytorch.loading import Network, drop_leftovers
from deploykit.frontends.pytorch.outputs import DROPPED, left_out, output_names
from deploykit.frontends.pytorch.suspects import suspect
from deploykit.frontends.pytorch.wrappers import Starting
from deploykit.frontends.source import Captured, Source, recorded_arguments, without
from deploykit.graph.reference import Run
from deploykit.recipe import Recipe
from deploykit.samples import Arrays, Tensor

STARTED = "started"
_IN_THE_RECIPE = "Give its first value in [initial], as 0 or a weight's name. If the input decides it, use `record`."
_AS_AN_OFFSET = (
    "Remove that default. To start from `h0`, add it to the state on the way in, and subtract it on the way out."
)


def pytorch_source(network: Network, recipe: Recipe, live_example: Any = None) -> Source:
    signature, decode = signature_of(network), recipe.decode
    if decode and decode.parts:
        steps_own = {decode.token, *decode.feed, *decode.state, *recipe.fix} - signature.parameters.keys()
        recipe = without(recipe, steps_own)
    examples, fixed = examples_of(recipe, network, live_example)
    (call, prober), notes = _first_that_runs(network, recipe, examples, fixed), list(network.notes)
    # A module that was saved whole may hold the state of its last training batch.
    if network.restored and not _runs(prober) and (stale := drop_leftovers(network)):
        call, prober = _first_that_runs(network, recipe, examples, fixed)
        notes.append(f"the saved {', '.join(stale)} did not fit these inputs, and start as the constructor has them")
    if not recipe.shape and not recipe.state:
        prober = with_time_axis(call, prober)
        if all(isinstance(dim, int) for tensor in prober.inputs for dim in tensor.shape):
            notes.append("every size is fixed at the example's. Name those that vary in [shape]")

    call, prober, first = _first(call, prober, recipe)
    names = output_names(recipe, call, first)
    notes += left_out(recipe, call, names, first.feeds)
    absent = {} if decode else absent_states(recipe, network)
    if absent:
        _, fixed = examples_of(recipe.model_copy(update={"fix": recipe.fix | absent}), network, live_example)
        at_first = Call(network, call.names, fixed)
        if not is_call_on_zeros(at_first, _request(call, prober, recipe, names, prober.probes()), first.feeds):
            notes.append(f"a stream's first call has no {', '.join(absent)}, so the model has the state `{STARTED}`")
            return _source_with_first_call(at_first, call, prober, recipe, names, notes)
    elif decode and not decode.parts and decode.state:
        refuse_other_defaults(network, call, decode.state, first.feeds, _AS_AN_OFFSET)
    elif decode or not recorded_arguments(recipe, network.name):  # a recording shows how its streams start
        refuse_other_defaults(network, call, recipe.state.keys() - recipe.initial.keys(), first.feeds, _IN_THE_RECIPE)
    return source_of(call, prober, recipe, names, notes)


def _source_with_first_call(
    first: Call, later: Call, prober: Prober, recipe: Recipe, names: list[str], notes: list[str]
) -> Source:
    call = Starting(first, later).as_call([*later.names, STARTED], inputs={name: name for name in later.names})
    recipe = recipe.model_copy(update={"state": recipe.state | {STARTED: next_name(STARTED)}})
    prober = prober_of(call, [*prober.inputs, Tensor(STARTED, "bool", (1,))], prober.example, recipe)
    return source_of(call, prober, recipe, [*names, next_name(STARTED)], notes)


def _first_that_runs(
    network: Network, recipe: Recipe, examples: list[Arrays], fixed: dict[str, Any]
) -> tuple[Call, Prober]:
    """The example's batch may be on one of several axes, and a tuple may have more items than the recipe names."""
    given = [name for name in dict.fromkeys([*recipe.shape, *examples[0], *recipe.state]) if name not in recipe.fix]

    def prepared(example: Arrays, fixed: dict[str, Any]) -> tuple[Call, Prober]:
        call = Call(network, given, fixed)
        check_names("[dtype]", recipe.dtype, [*call.names, *fixed], "input")
        return call, prober_of(call, [described(name, recipe, example) for name in call.names], example, recipe)

    call, prober = prepared(examples[0], fixed)
    if len(examples) > 1:
        return next((each for x in examples if takes_one_row(*(each := prepared(x, fixed)))), (call, prober))
    for nones in padded_tuples(prober, signature_of(network), fixed):
        if _runs((padded := prepared(examples[0], fixed | nones))[1]):
            return padded
    return call, prober


def _runs(prober: Prober) -> bool:
    with suppress(CannotRun):
        return bool(prober.first())
    return False


def prober_of(call: Call, inputs: Sequence[Tensor], example: Arrays, recipe: Recipe) -> Prober:
    """Its results are numbered, since they have no names yet."""
    return Prober(
        inputs, lambda feeds: {str(n): x for n, x in enumerate(call.run(feeds))}, example, source_limits(recipe)
    )


def _request(call: Call, prober: Prober, recipe: Recipe, names: list[str], probes: list[Probe]) -> Request:
    # At the largest sizes, no length inside the model is 0 or 1, which PyTorch would take for granted.
    sizes = {name: max(probe.sizes[name] for probe in probes) for name in probes[0].sizes}
    return Request(call, prober.inputs, names, sizes, source_limits(recipe), recipe.stream, recipe.initial)


def source_of(call: Call, prober: Prober, recipe: Recipe, names: list[str], notes: list[str]) -> Source:
    call.kept = [index for index, name in enumerate(names) if name != DROPPED]
    outputs = [names[index] for index in call.kept]
    probes = prober.probes()
    is_repeatable = all(map(are_close, probes[0].results.values(), call.run(probes[0].feeds)))
    feeds = [probes[0].feeds, {name: x / 2 if x.dtype.kind == "f" else x for name, x in probes[0].feeds.items()}]
    try:
        call.loaded.settle_weights([partial(call.run_on, each) for each in feeds])
    except RuntimeError as cause:
        call.loaded.restore()
        raise DeploykitError(f"it runs once, but not when it is called again: {cause}") from cause
    graph = graph_of(request := _request(call, prober, recipe, outputs, probes))
    while call.loaded.unsettle([state.first for state in graph.states]):
        graph = graph_of(request)
    if not is_repeatable:  # the capture has had its chance to name the line
        raise DeploykitError(
            "it gives other results for the same inputs, so it draws random numbers or keeps a state where it cannot "
            "be followed. Take the random numbers as an input, or keep the state in an attribute."
        )
    kept, given = {state.name: next_name(state.name) for state in graph.states}, recipe.initial
    notes = [*notes, *graph.notes]
    if kept:
        firsts = {state.name: state.first for state in graph.states}
        recipe = recipe.model_copy(update={"state": recipe.state | kept, "initial": firsts | given})
        notes.append(f"the module keeps a state, which is now the model's: {', '.join(kept)}")

    def weight(name: str) -> np.ndarray | None:
        return call.model.state_dict().get(name)

    def streams(of: Call = call) -> Run:
        call.loaded.restore()
        for state in (state for state in graph.states if state.name in given):
            value = given[state.name]
            state.start(named_array(value, weight, f"[initial] {state.name}") if isinstance(value, str) else value)
        return lambda feeds: dict(zip(outputs, of.run_on(feeds), strict=True))

    def run(feeds: Arrays) -> Arrays:
        try:
            return streams()(feeds)
        finally:
            call.loaded.restore()

    names = [*call.names, *call.fixed]
    source = Source(graph.model, recipe, run, prober.example, weight, names, notes, streams=streams, kept=tuple(kept))
    captured = Captured(graph.model.clone(), partial(suspect, call.loaded, graph.doubts), request, graph.writes)
    return replace(source, precise=lambda: streams(call.in_float64()), captured=captured)


def _first(call: Call, prober: Prober, recipe: Recipe) -> tuple[Call, Prober, Probe]:
    """If the code of a float32 module names float64, it may have to run in that."""
    try:
        return call, prober, prober.first()
    except CannotRun as refusal:
        if not re.search("double|float64", str(refusal), re.IGNORECASE):
            raise
        with suppress(CannotRun, RuntimeError):
            precise = prober_of(call := call.in_float64(), prober.inputs, prober.example, recipe)
            return call, precise, precise.first()
        raise
