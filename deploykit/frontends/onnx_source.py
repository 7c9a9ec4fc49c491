"""An ONNX model as a source."""

from functools import cache

import onnx_ir as ir

from deploykit.errors import DeploykitError
from deploykit.frontends.check import check_valid
from deploykit.frontends.interface import choose_outputs, fix_inputs, shape_inputs
from deploykit.frontends.source import Source, own_part, read_example
from deploykit.frontends.unnamed_batch import fix_unnamed_batch
from deploykit.graph.edit import prune
from deploykit.graph.metadata import Metadata, is_exported
from deploykit.graph.reference import Reference
from deploykit.graph.shapes import forget_shapes, tensors, with_inferred_shapes
from deploykit.passes.baked_lengths import ADVICE, repair_baked_lengths
from deploykit.passes.dynamic import is_dynamically_quantized
from deploykit.passes.fixed_lengths import freed_sizes, refuse_fixed_lengths
from deploykit.passes.foreign import move_to_runtime_domain
from deploykit.passes.opsets import within_opsets
from deploykit.passes.standardize import refuse_foreign_operators, standardize
from deploykit.recipe import Recipe
from deploykit.samples import Arrays


def onnx_source(model: ir.Model, recipe: Recipe, is_step: bool = False) -> Source:
    """Takes `model` over. A decoder's step keeps a dynamic batch, to take that of its encoder."""
    for key in ("weights", "weights_key", "args", "dtype"):
        if getattr(recipe, key):
            raise DeploykitError(f"`{key}` is for PyTorch sources, and an ONNX file holds its own. Remove it.")
    if Metadata.of(model).quantization is not None:
        raise DeploykitError("deploykit has quantized this file. Compile it, or export its fp32 source.")
    notes = [] if is_exported(model) else standardize(model)  # whose float64 states are Python's floats
    names = [str(value.name) for value in model.graph.inputs]
    weights = {name: value.const_value.numpy() for name, value in model.graph.initializers.items() if value.const_value}
    recipe = own_part(recipe, names).model_copy(update={"state": Metadata.of(model).state | recipe.state})
    fix_inputs(model, recipe)
    freed = freed_sizes(model, recipe.shape)
    unnamed = shape_inputs(model, recipe)
    if recipe.outputs:
        choose_outputs(model, recipe.outputs)
    prune(model.graph)
    refuse_foreign_operators(model)
    if not is_step:
        fix_unnamed_batch(model, recipe, unnamed)
    # The original keeps an older opset, so that the check covers its upgrade too.
    model = with_inferred_shapes(within_opsets(model, oldest=7))
    notes += repair_baked_lengths(model)
    if rounds := is_dynamically_quantized(model):
        notes.append(
            "ONNX Runtime had quantized this file. It is now a float model with the same rounded weights, so its "
            "results differ a little. The fp32 file that it was made from would be more accurate"
        )
    original = model.clone()
    move_to_runtime_domain(model)
    check_valid(model, raw=True)
    refuse_fixed_lengths(model, freed)

    original.metadata_props.clear()
    forget_shapes(original)
    reference = cache(lambda: Reference(original))

    def run(feeds: Arrays) -> Arrays:
        try:
            return reference().run(feeds)
        except DeploykitError as error:
            if "cannot be reshaped" in str(error) and original.producer_name == "pytorch":
                raise DeploykitError(f"{error} The traced length may be baked into that Reshape. {ADVICE}") from error
            raise

    example = read_example(recipe, [str(value.name) for value in model.graph.inputs], tensors(model.graph.inputs))
    return Source(model, recipe, run, example, weights.get, names, notes, rounds)
