"""Compose a recipe's `[decode]` table into the model, as standard ONNX, so that later stages need no special case."""

from collections.abc import Callable, Sequence
from functools import partial

import onnx_ir as ir

from deploykit.decoding.beam import beam_search
from deploykit.decoding.crf import Lookup, crf
from deploykit.decoding.ctc import ctc
from deploykit.decoding.forecast import forecast
from deploykit.decoding.generation import PROMPT_LENGTH, greedy, sample
from deploykit.decoding.interface import find
from deploykit.decoding.probabilities import gives_probabilities
from deploykit.decoding.transducer import joiner_scores, transducer
from deploykit.errors import DeploykitError
from deploykit.graph.build import make_names_unique
from deploykit.graph.edit import prune, share_equal_weights
from deploykit.graph.metadata import Metadata, is_exported
from deploykit.passes.opsets import copy_at_opset
from deploykit.recipe.decoding import Decode
from deploykit.samples import Arrays

# Each takes the recipe's model, then its other parts, then the table.
_KINDS: dict[str, Callable[..., ir.Model]] = {
    "greedy": greedy,
    "beam": beam_search,
    "ctc": ctc,
    "transducer": transducer,
    "sample": sample,
    "forecast": forecast,
}


def check_can_stream(decode: Decode) -> None:
    if not decode.can_stream:
        search = "CTC with `beams`" if decode.kind == "ctc" else f'kind = "{decode.kind}"'
        raise DeploykitError(
            f"[decode] with {search} reads a whole input in one call, so it goes with neither [state] nor `stream`. "
            "Remove them; a step's states belong in [decode]'s own `state`. CTC's best path and a transducer stream."
        )


def compose(
    model: ir.Model, parts: Sequence[ir.Model], decode: Decode, lookup: Lookup | None = None, seen: Arrays | None = None
) -> ir.Model:
    """A new model that decodes. `parts` are `decode.parts`, loaded; all are normalized, and left alone.

    `seen` holds the results of one run of the last of those models, which scores the tokens.
    """
    if (metadata := Metadata.of(model)).state or metadata.stream:
        check_can_stream(decode)
    models = [model, *parts]
    opset = max(each.opset_imports[""] for each in models)
    build = partial(crf, lookup=lookup) if lookup and decode.kind == "crf" else _KINDS[decode.kind]
    copies = [copy_at_opset(each, opset) for each in models]
    if scores := _token_scores(copies[-1], decode):
        probabilities = gives_probabilities(copies[-1], scores, decode, seen or {})
        decode = decode.model_copy(update={"probabilities": probabilities})
    composed = build(*copies, decode)
    composed.ir_version = max(each.ir_version for each in models)
    metadata = Metadata.of(composed) if is_exported(composed) else metadata
    for node in composed.graph.all_nodes():
        for value in node.outputs:
            if value not in composed.graph.outputs:
                value.shape = None  # the step's names for sizes may mean something else in the encoder
    make_names_unique(composed.graph)
    prune(composed.graph)
    share_equal_weights(composed)
    metadata.decode = decode.kind
    if decode.kind == "sample" and decode.start is not None:
        metadata.may_be_empty.append(PROMPT_LENGTH)
    metadata.store(composed)
    return composed


def _token_scores(model: ir.Model, decode: Decode) -> ir.Value | None:
    """A CRF's emissions are no token's probabilities, however they were made."""
    if decode.kind in ("crf", "forecast"):
        return None
    if decode.kind == "transducer":
        return joiner_scores(model, decode)
    return find(model.graph.outputs, decode.logits, "logits", f"output of the {'step' if decode.step else 'model'}")
