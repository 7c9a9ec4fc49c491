"""Writes into an item of a list, where the item's place or the list's length is only known at run time.

The stacks that hold such a list cannot tell which of its items have other names. So none may have one.
"""

from typing import Any

from deploykit.frontends.pytorch.capture.python import lists
from deploykit.frontends.pytorch.capture.tracing.findings import RestartCapture
from deploykit.frontends.pytorch.capture.tracing.recording import SHARED_ITEM, recording, refusal, users_line
from deploykit.frontends.pytorch.capture.values.choices import MOST_CASES, one_of
from deploykit.frontends.pytorch.capture.values.items import Item
from deploykit.frontends.pytorch.capture.values.symbolic_lists import is_symbolic
from deploykit.frontends.pytorch.capture.values.trees import tree_flatten
from deploykit.frontends.pytorch.internals import tree_unflatten


def item_to_change(sequence: Any, index: Any) -> Any:
    """The item that the list itself holds from now on."""
    current = recording()
    if not isinstance(index, slice) and not is_symbolic(sequence) and len(sequence) <= MOST_CASES:
        lists.unroll_loops_of(at := lists.place_in(list(sequence), index))
        return one_of((current.sizes.number(at) == place, item) for place, item in enumerate(sequence))
    if not current.is_copy(item := lists.indexed(sequence, index)):
        return item
    if not current.findings.changes_items:
        current.findings.changes_items = users_line()
        raise RestartCapture
    leaves, structure = tree_flatten(item)
    for other in current.snapshot(current.scopes).objects.values():
        theirs = Item.of(other) if other is not sequence and is_symbolic(other) else None
        is_alike = theirs.structure == structure if theirs else type(other) is type(item) and current.is_copy(other)
        if is_alike and not any(other is each for each in sequence):
            raise refusal(SHARED_ITEM)
    lists.assign(sequence, index, own := tree_unflatten(leaves, structure))
    return own
