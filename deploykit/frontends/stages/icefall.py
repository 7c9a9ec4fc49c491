"""icefall's streaming encoders state their window in their metadata, where sherpa-onnx reads it."""

import onnx_ir as ir

from deploykit.graph.metadata import is_exported
from deploykit.recipe import Recipe
from deploykit.recipe.stages import WindowKeys

_SIZE, _HOP = "T", "decode_chunk_len"


def with_stated_window(recipe: Recipe, model: ir.Model, notes: list[str]) -> Recipe:
    """Each state's next value has its name after `new_`."""
    size, hop = (model.metadata_props.get(key, "") for key in (_SIZE, _HOP))
    if is_exported(model) or not (size.isdecimal() and hop.isdecimal() and int(size) and int(hop)):
        return recipe
    inputs, outputs = ([str(value.name) for value in values] for values in (model.graph.inputs, model.graph.outputs))
    state = {name: f"new_{name}" for name in inputs if f"new_{name}" in outputs and name not in recipe.fix}
    recipe = recipe.model_copy(update={"state": state | recipe.state})
    if recipe.window is not None:
        return recipe
    notes.append(
        f"the file's metadata states windows of {size} frames that advance by {hop}. The library cuts them itself, "
        "so give it each frame once"
    )
    return recipe.model_copy(update={"window": WindowKeys(input=inputs[0], size=int(size), hop=int(hop))})
