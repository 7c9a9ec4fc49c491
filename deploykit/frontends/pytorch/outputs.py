"""Name a method's results."""

from collections.abc import Mapping, Sequence
from enum import Enum

import numpy as np

from deploykit.errors import DeploykitError
from deploykit.frontends.probes import Probe
from deploykit.frontends.pytorch.calling import Call
from deploykit.frontends.pytorch.pairing import check_pairing
from deploykit.frontends.pytorch.structures import flattened
from deploykit.recipe import Recipe
from deploykit.samples import Arrays
from deploykit.support.units import listed

DROPPED = "_"


def output_names(recipe: Recipe, call: Call, probe: Probe) -> list[str]:
    """`probe` is the last run of the call, whose results came with names or with empty strings."""
    own, results, feeds, decode = call.result_names, list(probe.results.values()), probe.feeds, recipe.decode
    shapes = ", ".join(str(list(result.shape)) for result in results)
    numbered = [f"output_{index}" for index in range(len(results))]
    if not results:
        raise DeploykitError("the method returns no tensor. Name the method that gives the model's results.")
    if recipe.outputs and all(own) and set(recipe.outputs) <= set(own):
        names = [name if name in recipe.outputs else DROPPED for name in own]
    elif recipe.outputs or all(own):
        names = recipe.outputs or list(own)
    elif decode and decode.step:
        names = list(set(decode.feed.values()) - feeds.keys()) if len(results) == 1 else []
    elif not decode and recipe.state and set(recipe.state.values()) <= set(numbered):  # as `record` has them
        rest = set(numbered) - set(recipe.state.values())
        names = ["output" if {name} == rest else name for name in numbered]
    else:
        state, stem = recipe.state, "output"
        if decode and not decode.parts:
            state, stem = decode.state or state, decode.logits or decode.prediction
        if names := by_convention(state, results, feeds, stem) or []:
            check_pairing(call, state, names, feeds)
    if len(names) != len(results):
        raise DeploykitError(
            f"the method returns {len(results)} tensors, of shapes {shapes}. "
            f'Name each in `outputs`, in that order; "{DROPPED}" drops one.'
        )
    kept = [name for name in names if name != DROPPED]
    if clash := [name for name in kept if name in feeds or kept.count(name) > 1]:
        raise DeploykitError(f"two inputs or outputs are named {clash[0]!r}. Choose other `outputs`.")
    if not kept:
        raise DeploykitError("`outputs` drops every result. Name at least one.")
    return names


def left_out(recipe: Recipe, call: Call, names: Sequence[str], feeds: Arrays) -> list[str]:
    """A note of the results that are no tensors. A state must not pass for the result in their place."""
    plain = [name for name, _ in flattened(call.observe(feeds)[1], (int, float, str, Enum, np.generic), "result")]
    if not plain or recipe.decode:
        return []
    text = (
        f"only tensors become outputs, which leaves out {listed(plain)}. Return tensors, with no .item() or .tolist()"
    )
    if not recipe.outputs and set(names) <= set(recipe.state.values()):
        raise DeploykitError(f"{text}.")
    return [text]


def by_convention(
    state: Mapping[str, str], results: Sequence[np.ndarray], feeds: Arrays, stem: str
) -> list[str] | None:
    """As nn.LSTM has it: the result comes first, and the next states follow in the order of the inputs."""
    names: dict[int, str] = {}
    states = [name for name in feeds if name in state]
    for shape in {feeds[name].shape for name in states}:
        takers = [name for name in states if feeds[name].shape == shape]
        places = [index for index, result in enumerate(results) if result.shape == shape]
        if len(places) > len(takers) and places[0] == 0:
            del places[0]
        if len(places) != len(takers):
            return None
        names |= {index: state[name] for index, name in zip(places, takers, strict=True)}
    rest = [index for index in range(len(results)) if index not in names]
    names |= {index: f"{stem}_{n}" if len(rest) > 1 else stem for n, index in enumerate(rest)}
    return [names[index] for index in range(len(results))]
