"""Each ATen operator's ONNX form. An operator that has none here is decomposed by PyTorch into ones that have.

A rule takes the scope, the operator's first argument, and the others by their names in its schema. Tensors come as
`Operand`s and run-time integers as `Dim`s; `g.shape` and `g.dtype` are the result's. NotImplemented declines.
"""

from typing import Any

from deploykit.frontends.pytorch.internals import schema_of
from deploykit.frontends.pytorch.translation.rules import (
    doubles,
    elementwise,
    indexing,
    logic,
    networks,
    reductions,
    shapes,
    sorting,
)
from deploykit.frontends.pytorch.translation.rules.adapters import Rule, unless_empty

RULES: dict[str, Rule] = networks.EVENTS | {
    name: unless_empty(rule)
    for module in (elementwise, indexing, logic, networks, reductions, shapes, sorting, doubles)
    for name, rule in module.RULES.items()
}


def rule_name(action: Any) -> str:
    """An operator that works in place has the rule of the one that does not. An event goes by its class."""
    if (schema := schema_of(action)) is None:
        return type(action).__name__
    library, _, name = schema.name.partition("::")
    if library not in ("aten", "prims"):  # a custom operator may have the name of one of PyTorch's
        return str(schema.name)
    return name.strip("_").removeprefix("i") if name.startswith("__") else name.removesuffix("_")
