"""`deploykit export`: a recipe, an ONNX file or a PyTorch model in; one simplified, checked ONNX file out."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from deploykit.artifact.names import check_name
from deploykit.compiler import unsupported_nodes
from deploykit.errors import DeploykitError
from deploykit.frontends import Export
from deploykit.frontends.keras_source import tutorial_decode
from deploykit.frontends.source import with_recorded_state
from deploykit.graph.files import check_replaceable, save_model
from deploykit.graph.metadata import Metadata
from deploykit.graph.shapes import tensors
from deploykit.graph.summary import RecurrentLayer, recurrent_layers
from deploykit.recipe import Recipe, find_recipe, split_source
from deploykit.recipe.defaults import EXPORTED
from deploykit.samples import Tensor
from deploykit.support.files import seen_from
from deploykit.support.units import listed


@dataclass(frozen=True)
class Exported:
    path: Path
    bytes: int
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    state: dict[str, str]
    layers: tuple[RecurrentLayer, ...]
    checked_at: tuple[dict[str, int], ...]  # the dynamic dimensions at which it gave its source's results
    notes: tuple[str, ...]
    stream: str | None = None
    delay: int = 0  # the frames of input by which a stream's outputs are late
    checked_samples: int = 0  # the real ones on which it gave its source's results


def export(
    source: Any = None, output: str | Path | None = None, *, dump: str | Path | None = None, **keys: Any
) -> Exported:
    """Write the ONNX file that the other commands take, once it has given its source's results.

    `source` is a recipe, an ONNX file, "net.py:Class", a live Keras model, or a live `nn.Module` or method of one.
    `keys` are the recipe's, such as `shape={"x": [1, "T", 40]}`. A live model's `example` may be a tensor, or a tuple
    or dict of them.
    """
    path = Path(output or EXPORTED)
    module = None if isinstance(source, str | Path | None) else source
    example = None if isinstance(keys.get("example"), str | Path | None) else keys.pop("example")
    stated = recipe_of(source, **keys)
    recipe = with_recorded_state(stated)
    _check_output(path, recipe)
    if recipe.name:
        check_name(recipe.name)

    work = Export(recipe, _refuse_unsupported, Path(dump) if dump else None)
    if recipe.state != stated.state:
        work.notes.append(f"the recorded calls fed back {', '.join(recipe.state)}, which the library keeps as state")
    model = work.run(module, example)
    metadata = Metadata.of(model)
    metadata.name, metadata.sample_rate = recipe.name or metadata.name, recipe.sample_rate or metadata.sample_rate
    metadata.data = {key: seen_from(path, data) for key, data in recipe.data if data is not None}
    metadata.store(model)
    save_model(model, path)

    return Exported(
        path=path,
        bytes=path.stat().st_size,
        inputs=tensors(model.graph.inputs, but=metadata.state),
        outputs=tensors(model.graph.outputs, but=metadata.state.values()),
        state=metadata.state,
        layers=recurrent_layers(model),
        checked_at=tuple(probe.sizes for probe in work.probes),
        notes=tuple(work.notes),
        stream=metadata.stream,
        delay=metadata.delay,
        checked_samples=metadata.source_check.samples,
    )


def recipe_of(source: Any, **keys: Any) -> Recipe:
    """A live module's recipe has only `keys`, and the module's class for a name."""
    if isinstance(source, str | Path | None):
        return find_recipe(source, **keys)
    if isinstance(decode := keys.get("decode"), dict):
        keys["decode"] = tutorial_decode(source, decode.get("step")) | decode
    name = type(getattr(source, "__self__", source)).__name__
    return find_recipe(name, **keys).model_copy(update={"model": name})


def _check_output(path: Path, recipe: Recipe) -> None:
    sources = [recipe.model, *(recipe.decode.parts.values() if recipe.decode else ())]
    sources += [stage["model"] for stage in (*recipe.before, *recipe.after) if isinstance(stage["model"], str)]
    if path.resolve() in [split_source(source)[0].resolve() for source in sources]:
        raise DeploykitError(f"{path} is the source, and would be replaced. Choose another -o.")
    check_replaceable(path)


def _refuse_unsupported(model: ir.Model) -> None:
    if nodes := unsupported_nodes(model):
        raise DeploykitError(
            f"deploykit cannot compile {listed(nodes)}. Write that part with the "
            "operators in docs/operators.md, or cut it off with `outputs` and leave it to the app."
        )
