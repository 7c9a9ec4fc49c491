"""A transducer's predictor and joiner as sources, with the fixed sizes of one row and one frame."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from deploykit.decoding.transducer import joiner_names, token_name
from deploykit.errors import DeploykitError
from deploykit.frontends.source import Source
from deploykit.recipe import Recipe
from deploykit.recipe.decoding import Decode
from deploykit.recipe.schema import Shape


@dataclass(frozen=True)
class Part:
    """An ONNX file or a method, before its shapes are chosen."""

    recipe: Recipe  # what the tables say of it
    names: Sequence[str]  # of all its inputs
    # Those that need a value, in order. A file declares their shapes, and a method does not.
    inputs: dict[str, Sequence[object] | None]
    open: Callable[[Recipe], Source]


def predictor_source(part: Part, decode: Decode) -> Source:
    recipe = part.recipe.model_copy(update={"state": decode.state})
    token, context = token_name(part.inputs, decode), decode.context_size or 1
    if (declared := part.inputs[token]) is None:
        recipe = recipe.model_copy(update={"dtype": {token: "int64"} | recipe.dtype})
        shapes: list[Shape] = [[1, context], [context]]
    else:
        shapes = [_fixed(declared, last=context)]
    return _first_that_runs(part, recipe, ({token: shape} for shape in shapes), lambda source: True)


def joiner_source(part: Part, decode: Decode, frames: np.ndarray, prediction: np.ndarray) -> Source:
    """`frames` and `prediction` are results of the encoder and the predictor."""
    features = [size for axis, size in enumerate(frames.shape) if axis != decode.time_axis][-1:] or [1]
    names, sizes = joiner_names(part.inputs, decode), (features[0], prediction.size)

    def layouts() -> Iterator[dict[str, Shape]]:
        if all(declared := [part.inputs[name] for name in names]):
            yield {name: _fixed(shape or (), size) for name, shape, size in zip(names, declared, sizes, strict=True)}
            return
        for layout in ((1, -1), (1, 1, -1), (1, 1, 1, -1), (1, -1, 1)):
            yield {name: [n if n > 0 else size for n in layout] for name, size in zip(names, sizes, strict=True)}

    def scores_one_pair(source: Source) -> bool:
        """A wrong layout may broadcast without an error."""
        return all(sum(dim != 1 for dim in value.shape or ()) <= 1 for value in source.model.graph.outputs[:1])

    return _first_that_runs(part, part.recipe, layouts(), scores_one_pair)


def _fixed(declared: Sequence[object], last: int) -> Shape:
    """A free size is the batch or time, and so 1. But if no size is declared, the last is `last`."""
    shape: Shape = [dim if isinstance(dim, int) and dim > 0 else 1 for dim in declared]
    is_open = shape and set(shape) == {1} and declared[-1] != 1
    return [*shape[:-1], last] if is_open else shape


def _first_that_runs(
    part: Part, recipe: Recipe, layouts: Iterable[dict[str, Shape]], fits: Callable[[Source], bool]
) -> Source:
    refusals = []
    for shapes in layouts:
        stated = {name: [dim if isinstance(dim, int) else 1 for dim in shape] for name, shape in recipe.shape.items()}
        try:
            if fits(source := part.open(recipe.model_copy(update={"shape": shapes | stated}))):
                return source
            refusals.append(DeploykitError(f"given {shapes | stated}, it does not give one score for each class."))
        except DeploykitError as refusal:
            refusals.append(refusal)
    raise refusals[0]
