"""A Keras model as a source: tf2onnx converts it, and Keras itself gives the results that the export must match."""

from dataclasses import replace
from pathlib import Path

import onnx
import onnx_ir as ir

from deploykit.errors import DeploykitError, stage
from deploykit.frontends.file_types import require_keras
from deploykit.frontends.interface import fixed_values
from deploykit.frontends.keras_to_onnx import KerasModel
from deploykit.frontends.onnx_source import onnx_source
from deploykit.frontends.source import Source
from deploykit.recipe import Recipe
from deploykit.samples import Arrays
from deploykit.support.isolation import Isolated
from deploykit.support.progress import working


def converted(path: Path) -> tuple[Isolated[KerasModel], ir.Model, dict[str, str]]:
    """The model in Keras, the same in ONNX, and its states."""
    if not path.is_file():
        raise DeploykitError(f"{path} does not exist. Give a file that Keras's model.save wrote.")
    require_keras(path)
    with working("Converting from Keras"):
        with stage(f"loading {path} in Keras"):
            keras = Isolated(KerasModel, str(path.absolute()))
        with stage(f"converting {path} with tf2onnx"):
            content, state = keras.call(KerasModel.convert)
    return keras, ir.from_proto(onnx.ModelProto.FromString(content)), state


def keras_source(recipe: Recipe) -> Source:
    keras, model, state = converted(Path(recipe.model))
    fixed = fixed_values(model, recipe)
    source = onnx_source(model, recipe.model_copy(update={"state": state | recipe.state}))

    def run(feeds: Arrays) -> Arrays:
        """Only the converted file knows an inner tensor that `outputs` names, and the types that deploykit uses."""
        results, own = source.run(feeds), keras.call(KerasModel.run, fixed | feeds)
        return {name: own.get(name, result).astype(result.dtype) for name, result in results.items()}

    return replace(source, run=run)
