"""What a captured method returns must be the same tensors, whichever way it ran."""

from typing import Any

import torch
from torch import Tensor

from deploykit.frontends.pytorch.binding import flat_results
from deploykit.frontends.pytorch.capture.branching.lifting import as_one_tensor
from deploykit.frontends.pytorch.capture.tracing.recording import recording, refusal
from deploykit.frontends.pytorch.capture.values.choices import (
    Choice,
    Composite,
    built,
    cases_of,
    narrowed,
    refuse_undefined,
    tree_of,
)
from deploykit.frontends.pytorch.capture.values.symbolic_lists import SymbolicList


def settled(returned: Any) -> Any:
    """With no Choice in it. One that holds no tensor is left out of the results, like any such value."""

    def without_choices(tree: Any) -> Any:
        if isinstance(tree := narrowed(tree), Choice):
            if not any(flat_results(built(value)) for _, value in cases_of(tree)):
                return None
            value = narrowed(as_one_tensor(built(tree)))
            if isinstance(value, Choice):
                raise refusal(
                    f"leads to a result that is {value!r}, as the data decides. "
                    "Return tensors of one rank every time, such as zeros in place of None."
                )
            return settled(value)
        if isinstance(tree, Composite):
            return Composite(tree.like, {key: without_choices(item) for key, item in tree.items.items()})
        return tree

    if not recording().has_choices:
        return returned
    return built(without_choices(tree_of(returned, recording().snapshot([lambda: returned]), is_new=lambda _: True)))


def output(result: Any) -> Tensor:
    refuse_undefined(result)
    if isinstance(result, SymbolicList):
        raise refusal("returns a list whose length is only known at run time. Return torch.stack of it.")
    if not isinstance(result, Tensor):
        raise refusal("returns a complex tensor, which ONNX does not have. Return torch.view_as_real of it.")
    recording().origins.untyped.pop(id(result), None)  # the wider type holds its values
    return result.float() if result.dtype == torch.float64 and recording().keeps_float64 else result
