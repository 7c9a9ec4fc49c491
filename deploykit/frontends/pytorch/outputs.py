"""Name a method's results."""

from collections.abc import Mapping, Sequence

import numpy as np

from deploykit.errors import DeploykitError
from deploykit.recipe import Recipe
from deploykit.samples import Arrays

DROPPED = "_"


def output_names(recipe: Recipe, own: Sequence[str], results: Sequence[np.ndarray], feeds: Arrays) -> list[str]:
    """`own` are the names that the results came with, or empty strings."""
    shapes = ", ".join(str(list(result.shape)) for result in results)
    if not results:
        raise DeploykitError("the method returns no tensor. Name the method that gives the model's results.")
    if recipe.outputs and all(own) and set(recipe.outputs) <= set(own):
        names = [name if name in recipe.outputs else DROPPED for name in own]
    elif recipe.outputs or all(own):
        names = recipe.outputs or list(own)
    elif (decode := recipe.decode) and decode.step:
        names = list(set(decode.feed.values()) - feeds.keys()) if len(results) == 1 else []
    elif decode and not decode.parts:
        names = by_convention(decode.state or recipe.state, results, feeds, decode.logits or decode.prediction) or []
    else:
        names = by_convention(recipe.state, results, feeds, "output") or []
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
