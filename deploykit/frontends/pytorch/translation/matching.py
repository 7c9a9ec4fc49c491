"""See whether a loop's first iteration computes what a later one would, given the right values to start from."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from deploykit.graph.build import constant_of


def first_values(
    firsts: Sequence[ir.Value],
    laters: Sequence[ir.Value],
    parameters: Collection[ir.Value],
    is_outer: Callable[[ir.Value], bool],
) -> dict[ir.Value, ir.Value] | None:
    """For each parameter that matters, the value from outside the loop that makes the iterations alike."""
    found: dict[ir.Value, ir.Value] = {}
    pending: list[tuple[Any, Any]] = list(zip(firsts, laters, strict=True))
    seen: set[tuple[Any, Any]] = set()
    while pending:
        first, later = pair = pending.pop()
        if first is later or pair in seen:
            continue
        seen.add(pair)
        if first is None or later is None:
            return None
        if later in parameters:
            if not is_outer(first) or found.setdefault(later, first) is not first:
                return None
        elif first.producer() is None or later.producer() is None:
            a, b = constant_of(first), constant_of(later)
            if a is None or b is None or a.dtype != b.dtype or not np.array_equal(a, b):
                return None
        elif first.index() == later.index() and _are_alike(one := first.producer(), other := later.producer()):
            pending += zip(one.inputs, other.inputs, strict=True)
            for name, given in one.attributes.items():
                if given.type == ir.AttributeType.GRAPH:
                    seen.update(zip(given.value.inputs, other.attributes[name].value.inputs, strict=True))
                    pending += zip(given.value.outputs, other.attributes[name].value.outputs, strict=True)
        else:
            return None
    return found


def _are_alike(one: ir.Node, other: ir.Node) -> bool:
    def outline(node: ir.Node) -> Any:
        attributes = {
            name: (len(x.value.inputs), len(x.value.outputs)) if x.type == ir.AttributeType.GRAPH else x.value
            for name, x in node.attributes.items()
        }
        return node.op_type, len(node.inputs), len(node.outputs), attributes

    return outline(one) == outline(other)
