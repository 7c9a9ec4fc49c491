"""What `export` starts from, whichever framework made it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from deploykit.frontends.raw_samples import guessed_input, with_raw_samples
from deploykit.graph.reference import Run
from deploykit.recipe import Recipe
from deploykit.samples import Arrays, Interface, Tensor, find_sources, first_calls, with_batch_axis
from deploykit.samples.arguments import Argument, merged
from deploykit.samples.batches import unbatched
from deploykit.samples.layout import SampleLayout


@dataclass(frozen=True)
class Captured:
    """A graph that was made from code, before any pass. If that differs from the code, no pass is at fault."""

    model: ir.Model
    # Names a line, given a run of the code that the graph agrees with and one that it does not.
    suspect: Callable[[Callable[[], object], Callable[[], object]], str]
    request: Any = None  # what was captured, in the front end's own terms
    writes: bool = False  # the code changes a variable that outlives the call


@dataclass(frozen=True)
class Source:
    model: ir.Model  # with the recipe's inputs and outputs, and otherwise as it came
    recipe: Recipe  # the part that is about this model
    run: Run  # the original, which takes and gives the same names
    example: Arrays
    weight: Callable[[str], np.ndarray | None]  # finds one of the original's weights by name
    names: Collection[str]  # the inputs that it had before [fix]
    notes: list[str] = field(default_factory=list)
    quantized: bool = False  # the original rounds its activations, and the export does not
    # Gives the original as it was loaded, which keeps its own state from call to call. It ends the copy before it,
    # and so does `run`.
    streams: Callable[[], Run] | None = None
    precise: Callable[[], Run] | None = None  # the same, computing in float64
    kept: tuple[str, ...] = ()  # the states that the original keeps itself. Made-up values mean nothing there
    captured: Captured | None = None
    # An input or output that the original rounds -> the size of one step. None where each call chooses it.
    steps: Mapping[str, float | None] = field(default_factory=dict)


def read_example(recipe: Recipe, inputs: list[str], declared: Sequence[Tensor] = ()) -> Arrays:
    """One call's real inputs: from `example`, or else from the first calibration sample."""
    return read_examples(recipe, inputs, declared)[0]


def read_examples(recipe: Recipe, inputs: list[str], declared: Sequence[Tensor] = ()) -> list[Arrays]:
    """The example, cut to one row along each axis that may be its batch."""
    if not (data := recipe.example or (recipe.data.calibration if _has_own_samples(recipe) else None)):
        return [{}]
    names = [name for name in inputs if name not in recipe.state and name not in recipe.fix]
    known = {tensor.name: tensor for tensor in declared}
    model = _example_interface(recipe, tuple(known.get(name) or guessed_input(recipe, name) for name in names))
    source = find_sources(data, names, model)[0]
    if source.layout and source.layout.stacked:
        if all(name in known or name in recipe.shape for name in names):
            source = replace(unbatched(source, model)[0], layout=None)
        elif recipe.example:
            source = replace(source, layout=None)
    calls = first_calls(source, recipe.state)
    lacks_state = bool(recipe.state) and not recipe.state.keys() & calls[0].keys()
    is_stream = lacks_state and bool(recipe.loop or not recipe.stream) and not (source.layout and source.layout.stream)
    return [{name: _one_call(x, recipe.shape.get(name), is_stream) for name, x in call.items()} for call in calls]


def _example_interface(recipe: Recipe, inputs: tuple[Tensor, ...]) -> Interface:
    states, stream = tuple(recipe.state), None if recipe.loop else recipe.stream
    if stream and recipe.columns:  # a stretch of the table is example enough
        states, stream = (), None
    bounds = {size: (1, limit) for size, limit in recipe.limit.items()}
    # Only the graph will show whether a table may have gaps, and the samples are checked against it then.
    inputs = tuple(replace(tensor, takes_nan=True) for tensor in inputs)
    model = Interface(inputs, (), states, bounds, stream, recipe.sample_rate)
    return with_raw_samples(model, recipe) if inputs and _has_own_samples(recipe) else model


def _has_own_samples(recipe: Recipe) -> bool:
    """A model that generates or forecasts is a step, and the samples are those of the loop around it."""
    return not (recipe.decode and recipe.decode.kind in ("sample", "forecast"))


def _one_call(array: np.ndarray, shape: Sequence[int | str] | None, is_stream: bool) -> np.ndarray:
    if shape is None:
        return array[0, ...] if is_stream and array.ndim else array
    # One more axis is that of the calls, even where only the module knows that it keeps a state.
    while array.ndim > len(shape) and len(array) and (is_stream or len(array) == 1 or array.ndim == len(shape) + 1):
        array = array[0, ...]
    return with_batch_axis(array, shape)


def recorded_arguments(recipe: Recipe, method: str) -> tuple[Argument, ...]:
    """Those that `record` saw a method of this name get, in all of the recipe's samples."""
    places = [path for path in (recipe.example, recipe.data.calibration, recipe.data.evaluation) if path]
    files = [file for path in places for file in (sorted(path.glob("*.npz")) if path.is_dir() else [path])]
    layouts, own = filter(None, map(SampleLayout.of_file, files)), method.rpartition(".")[2]
    forms = {layout.arguments: None for layout in layouts if layout.method.rpartition(".")[2] == own}
    return reduce(merged, forms) if forms else ()


def with_recorded_state(recipe: Recipe) -> Recipe:
    """A recipe that says nothing of state or of outputs takes the state that `record` saw being fed back."""
    data = recipe.data.calibration
    if not data or recipe.state or recipe.outputs or recipe.stream or recipe.loop or recipe.decode:
        return recipe
    layout = SampleLayout.of_file(min(data.glob("*.npz"), default=data))
    if not layout or not all(state.starts_at_zero for state in layout.state.values()):
        return recipe
    return recipe.model_copy(update={"state": {name: state.output for name, state in layout.state.items()}})


def without(recipe: Recipe, names: Collection[str]) -> Recipe:
    """The recipe, less what it says of these inputs. An encoder and its step share its tables."""
    tables = {"shape": recipe.shape, "fix": recipe.fix, "dtype": recipe.dtype}
    return recipe.model_copy(
        update={key: {name: x for name, x in table.items() if name not in names} for key, table in tables.items()}
    )


def own_part(recipe: Recipe, names: Collection[str]) -> Recipe:
    """What the recipe says of an encoder with these inputs. The rest is for its step to take or refuse."""
    if not (recipe.decode and recipe.decode.parts):
        return recipe
    return without(recipe, {*recipe.shape, *recipe.fix, *recipe.dtype} - set(names))
