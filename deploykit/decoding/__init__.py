"""Compose a recipe's `[decode]` table into the model, as standard ONNX, so that later stages need no special case."""

import sys
from collections.abc import Callable

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from deploykit.decoding.beam import beam_search
from deploykit.decoding.ctc import ctc
from deploykit.decoding.forecast import forecast
from deploykit.decoding.generation import PROMPT_LENGTH, greedy, sample
from deploykit.errors import DeploykitError, stage
from deploykit.graph.build import make_names_unique
from deploykit.graph.edit import prune
from deploykit.metadata import Metadata
from deploykit.recipe.decoding import Decode

_WITH_ENCODER: dict[str, Callable[[ir.Model, ir.Model, Decode], ir.Model]] = {"greedy": greedy, "beam": beam_search}
_ALONE: dict[str, Callable[[ir.Model, Decode], ir.Model]] = {"ctc": ctc, "sample": sample, "forecast": forecast}


def compose(model: ir.Model, step: ir.Model | None, decode: Decode) -> ir.Model:
    """A new model that decodes in one call. `step` is `decode.step`, loaded; both are normalized, and left alone."""
    metadata = Metadata.of(model)
    if metadata.state or metadata.stream:
        raise DeploykitError(
            "[decode] reads a whole input in one call, so it goes with neither [state] nor `stream`. Remove them; "
            "a step's states belong in [decode]'s own `state`."
        )
    if step is None:
        composed = _ALONE[decode.kind](model.clone(), decode)
    else:
        opset = max(model.opset_imports[""], step.opset_imports[""])
        composed = _WITH_ENCODER[decode.kind](_copy_at(model, opset), _copy_at(step, opset), decode)
        composed.ir_version = max(model.ir_version, step.ir_version)
    for node in composed.graph.all_nodes():
        for value in node.outputs:
            if value not in composed.graph.outputs:
                value.shape = None  # the step's names for sizes may mean something else in the encoder
    make_names_unique(composed.graph)
    prune(composed.graph)
    passes.DeduplicateHashedInitializersPass(size_limit=sys.maxsize)(composed)
    metadata.decode = decode.kind
    if decode.kind == "sample" and decode.start is not None:
        metadata.may_be_empty.append(PROMPT_LENGTH)
    metadata.store(composed)
    return composed


def _copy_at(model: ir.Model, opset: int) -> ir.Model:
    if model.opset_imports[""] == opset:
        return model.clone()
    with stage(f"bringing the encoder and the step to opset {opset}"):
        return ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(model), opset))
