"""The order of the passes. To add one, write a function under `@graph_pass` in a file of its own, and list it here.

A front end hands over a graph in one dialect (`standardize`). `PASSES` bring it to the exported form, which is then
checked against its source. What a recipe asks for follows the check: a decoder, `loop` or `stream`. The compiler runs
one pass of its own, `tile_time`, whose result is not standard ONNX.
"""

from collections.abc import Callable, Collection

import onnx_ir as ir

from deploykit.passes.base import Pass
from deploykit.passes.cells import fuse_scans, fuse_steps, loops_to_scans, split_joined_inputs
from deploykit.passes.foreign import expand_foreign_operators
from deploykit.passes.lists import lists_to_tensors
from deploykit.passes.opsets import convert_opset
from deploykit.passes.simplify import simplify
from deploykit.passes.tidy import tidy

PASSES: list[Pass] = [
    convert_opset,
    expand_foreign_operators,
    simplify,
    tidy,
    # Loops, to one plain form.
    lists_to_tensors,
    loops_to_scans,
    # Cells of plain operators, and the loops around them, to LSTM, GRU and RNN.
    fuse_steps,
    fuse_scans,
    split_joined_inputs,
    tidy,
]


def run_passes(
    model: ir.Model, skip: Collection[Pass] = (), after: Callable[[str, ir.Model], object] = lambda name, model: None
) -> None:
    """In place. `after` is shown the name and the result of each pass that changes the model."""
    for each in PASSES:
        if each not in skip and each(model).modified:
            after(each.name, model)
