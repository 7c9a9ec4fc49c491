"""The tensors and numbers in a list's item. The user's own objects are taken apart too, once nothing else has worked.

That comes last because the list then holds copies, and an object may be meant to be shared.
"""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from deploykit.frontends.pytorch import internals
from deploykit.frontends.pytorch.capture.tracing.findings import Precaution
from deploykit.frontends.pytorch.capture.tracing.recording import recording
from deploykit.frontends.pytorch.tables import contents_of, is_record_class, is_users_class, made_with


@dataclass(frozen=True)
class _Fields:
    kind: type
    contents: dict[str, Any]


internals.register_pytree_node(
    _Fields,
    lambda fields: (list(fields.contents.values()), (fields.kind, list(fields.contents))),
    lambda values, outline: made_with(outline[0], dict(zip(outline[1], values, strict=True))),
)


def is_users_record(value: Any) -> bool:
    return is_record_class(type(value)) and (is_users_class(type(value)) or type(value) is SimpleNamespace)


def _opened(tree: Any) -> Any:
    def leaf(value: Any) -> Any:
        return _Fields(type(value), _opened(contents_of(value))) if is_users_record(value) else value

    return internals.tree_map(leaf, tree) if recording().takes(Precaution.RECORDS_IN_PARTS) else tree


def tree_flatten(tree: Any) -> tuple[list[Any], Any]:
    return internals.tree_flatten(_opened(tree))


def tree_leaves(tree: Any) -> list[Any]:
    return internals.tree_leaves(_opened(tree))


def tree_map(function: Callable[..., Any], *trees: Any) -> Any:
    return internals.tree_map(function, *map(_opened, trees))
