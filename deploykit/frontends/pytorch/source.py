"""A PyTorch method as a source."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from deploykit.errors import DeploykitError
from deploykit.frontends.interface import check_names
from deploykit.frontends.probes import CannotRun, Probe, Prober, source_limits
from deploykit.frontends.pytorch.binding import signature_of
from deploykit.frontends.pytorch.calling import Call
from deploykit.frontends.pytorch.inputs import described, examples_of, padded_tuples, takes_one_row, with_time_axis
from deploykit.frontends.pytorch.loading import Network, drop_leftovers
from deploykit.frontends.pytorch.outputs import DROPPED, output_names
from deploykit.frontends.pytorch.routes import graph_of, next_name
from deploykit.frontends.pytorch.state import are_close, find_state
from deploykit.frontends.source import Source, without
from deploykit.graph.reference import Run
from deploykit.recipe import Recipe
from deploykit.samples import Arrays, Tensor

_CALLS = 4  # in a row, to see what the module keeps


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

    first = _first(call, prober)
    names = output_names(recipe, call.result_names, list(first.results.values()), first.feeds)
    return source_of(call, prober, recipe, names, notes)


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


def source_of(call: Call, prober: Prober, recipe: Recipe, names: list[str], notes: list[str]) -> Source:
    call.kept = [index for index, name in enumerate(names) if name != DROPPED]
    outputs = [names[index] for index in call.kept]
    probes = prober.probes()
    if not are_close(list(probes[0].results.values()), call.run(probes[0].feeds)):
        raise DeploykitError(
            "it gives other results for the same inputs, so it draws random numbers or keeps a state outside its "
            "modules. Take the random numbers as an input, or keep the state in an attribute."
        )
    _find_state(call, prober, probes, outputs)
    model = graph_of(call, prober.inputs, outputs, probes)
    firsts = call.state.first_values()
    kept = {name: next_name(name) for name in firsts}
    if kept:
        recipe = recipe.model_copy(update={"state": recipe.state | kept, "initial": firsts | recipe.initial})
        notes = [*notes, f"the module keeps a state, which is now the model's: {', '.join(kept)}"]

    def run(feeds: Arrays) -> Arrays:
        call.state.loaded.restore()
        return dict(zip([*outputs, *kept.values()], call.run(feeds), strict=True))

    def streams() -> Run:
        call.state.loaded.restore()
        return lambda feeds: dict(zip(outputs, call.run_on(feeds), strict=True))

    def weight(name: str) -> np.ndarray | None:
        return call.model.state_dict().get(name)

    example, inputs = prober.example | call.state.examples(), [*call.names, *call.fixed]
    return Source(model, recipe, run, example, weight, inputs, notes, streams=streams, kept=tuple(kept))


def _first(call: Call, prober: Prober) -> Probe:
    """The module has been made float32. If its code names float64 as well, it has to run in that."""
    try:
        return prober.first()
    except CannotRun as refusal:
        if not re.search("double|float64", str(refusal), re.IGNORECASE):
            raise
        with suppress(CannotRun, RuntimeError):
            call.use_float64()
            return prober.first()
        raise


def _find_state(call: Call, prober: Prober, probes: list[Probe], outputs: list[str]) -> None:
    first = probes[0]
    feeds = [first.feeds, *(prober.at(first.sizes, seed).feeds for seed in range(1, _CALLS))]
    resized = {
        next(name for name in first.sizes if probe.sizes[name] != first.sizes[name]): partial(call.run_on, probe.feeds)
        for probe in probes[:0:-1]
    }
    try:
        find_state(call.state, [partial(call.run_on, each) for each in feeds], resized, [*call.names, *outputs])
    except RuntimeError as cause:
        raise DeploykitError(f"it runs once, but not when it is called again: {cause}") from cause
    finally:
        call.state.loaded.restore()
