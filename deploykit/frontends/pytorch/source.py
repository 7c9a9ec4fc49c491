"""A PyTorch method as a source."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from deploykit.errors import DeploykitError
from deploykit.frontends.interface import check_names
from deploykit.frontends.probes import Prober, source_limits
from deploykit.frontends.pytorch.calling import Call, signature_of
from deploykit.frontends.pytorch.inputs import described, example_of, with_time_axis
from deploykit.frontends.pytorch.loading import Network
from deploykit.frontends.pytorch.outputs import DROPPED, output_names
from deploykit.frontends.pytorch.tracing import traced
from deploykit.frontends.source import Source, without
from deploykit.recipe import Recipe
from deploykit.samples import Arrays, Tensor


def pytorch_source(network: Network, recipe: Recipe, live_example: Any = None) -> Source:
    signature, decode = signature_of(network), recipe.decode
    if decode and decode.parts:
        steps_own = {decode.token, *decode.feed, *decode.state, *recipe.fix} - signature.parameters.keys()
        recipe = without(recipe, steps_own)
    example, fixed = example_of(recipe, signature, live_example)
    given = [name for name in dict.fromkeys([*recipe.shape, *example, *recipe.state]) if name not in fixed]
    call = Call(network, given, fixed)
    check_names("[dtype]", recipe.dtype, [*call.names, *fixed], "input")
    prober = prober_of(call, [described(name, recipe, example) for name in call.names], example, recipe)
    notes = list(network.notes)
    if not recipe.shape and not recipe.state:
        prober = with_time_axis(call, prober)
        if all(isinstance(dim, int) for tensor in prober.inputs for dim in tensor.shape):
            notes.append("every size is fixed at the example's. Name those that vary in [shape]")

    first = prober.first()
    names = output_names(recipe, call.result_names, list(first.results.values()), first.feeds)
    return source_of(call, prober, recipe, names, notes)


def prober_of(call: Call, inputs: Sequence[Tensor], example: Arrays, recipe: Recipe) -> Prober:
    """Its results are numbered, since they have no names yet."""
    return Prober(
        inputs, lambda feeds: {str(n): x for n, x in enumerate(call.run(feeds))}, example, source_limits(recipe)
    )


def source_of(call: Call, prober: Prober, recipe: Recipe, names: list[str], notes: list[str]) -> Source:
    call.kept = [index for index, name in enumerate(names) if name != DROPPED]
    outputs = [names[index] for index in call.kept]

    def run(feeds: Arrays) -> Arrays:
        return dict(zip(outputs, call.run(feeds), strict=True))

    def weight(name: str) -> np.ndarray | None:
        return call.model.state_dict().get(name)

    probes = prober.probes()
    for before, again in zip(probes[0].results.values(), call.run(probes[0].feeds), strict=True):
        if before.shape != again.shape or not np.allclose(before, again, rtol=1e-4, atol=1e-6, equal_nan=True):
            raise DeploykitError(
                "it gives other results when called again, so it keeps a state in an attribute or draws random "
                "numbers. Take the state as a parameter, return its next value, and pair them in [state]."
            )
    model = traced(call, prober.inputs, outputs, probes)
    return Source(model, recipe, run, prober.example, weight, [*call.names, *call.fixed], notes)
