"""A stream's first call may have None for its state, which need not mean the same as zeros."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

import numpy as np

from deploykit.errors import DeploykitError
from deploykit.frontends.pytorch.binding import signature_of
from deploykit.frontends.pytorch.calling import Call, are_close
from deploykit.frontends.pytorch.capture.exporting import Request
from deploykit.frontends.pytorch.graphs import graph_of
from deploykit.frontends.pytorch.loading import Network
from deploykit.frontends.pytorch.translation.matching import first_values
from deploykit.frontends.pytorch.wrappers import BesideZeros
from deploykit.graph.edit import unwrapped
from deploykit.passes.simplify import simplify
from deploykit.samples import Arrays


def is_call_on_zeros(first: Call, later: Request, feeds: Arrays) -> bool:
    """Only if the two are one graph. A run may show sooner that they are not."""
    if _differs_from_zeros(first, later.call, feeds):
        return False
    states = [name for name in later.call.names if name not in first.names]
    inputs, names = {name: name for name in first.names}, [*first.names, *states]
    call = BesideZeros(first, later.call).as_call(names, inputs=inputs, states={name: name for name in states})
    count, tensors = len(later.outputs), {tensor.name: tensor for tensor in later.inputs}
    outputs = [f"result/{index}" for index in range(1 + 2 * count)]
    with suppress(DeploykitError):
        graph = graph_of(replace(later, call=call, inputs=[tensors[name] for name in call.names], outputs=outputs))
        simplify(graph.model)
        results = [unwrapped(value) for value in graph.model.graph.outputs[1:]]
        # A state of the module's own would pass from one of the two calls to the other.
        return not graph.states and first_values(results[:count], results[count:], (), lambda value: False) == {}
    return False


def refuse_other_defaults(network: Network, call: Call, zeros: Collection[str], feeds: Arrays, advice: str) -> None:
    """`zeros` are the states that start at zero, and that the user's own code may leave out at first."""
    for parameter in signature_of(network).parameters.values():
        states = call.binding.inputs_in(parameter.name)
        if parameter.default is not None or not states or not set(states) <= set(zeros):
            continue
        first = Call(network, [name for name in call.names if name not in states], call.fixed | {parameter.name: None})
        with suppress(RuntimeError):  # it does not run without that state
            is_random = not all(map(are_close, first.run(feeds), first.run(feeds)))
            if not is_random and _differs_from_zeros(first, call, feeds):
                raise DeploykitError(
                    f"the state {states[0]!r} would start at zero, but the method starts otherwise when "
                    f"`{parameter.name}` is None. {advice}"
                )


def _differs_from_zeros(first: Call, later: Call, feeds: Arrays) -> bool:
    zeros = {name: x if name in first.names else np.zeros_like(x) for name, x in feeds.items()}
    return not all(map(are_close, first.run(feeds), later.run(zeros)))
