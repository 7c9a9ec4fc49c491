"""Results with no names are paired with states by their order and shapes. Refuse where the code says otherwise."""

import ast
import inspect
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from deploykit.errors import DeploykitError
from deploykit.frontends.pytorch.binding import flat_results
from deploykit.frontends.pytorch.calling import Call, are_close
from deploykit.samples import Arrays

# As in `h_new` and `prev_state`.
_AFFIXES = {"new", "next", "old", "prev", "last", "in", "out", "t", "tm1"}
_ADVICE = (
    "Return the result first and then each next state in the order of the parameters, or return a dict. "
    "For the recipe's own model, you can also name each result in `outputs`."
)


def check_pairing(call: Call, state: Mapping[str, str], names: Sequence[str], feeds: Arrays) -> None:
    """`names` are those that the convention gave the results."""
    if not state:
        return
    method, returned, left = call.observe(feeds)
    results, variables = call.run(feeds), list(_returned_variables(method, returned))
    for name, output in state.items():
        if name not in feeds or output not in names:
            continue
        place = names.index(output)
        alike = [(index, own) for index, own in variables if results[index].shape == feeds[name].shape]
        named = {index: own for index, own in alike if own == output or _stem(own) == _stem(name)}
        if named and place not in named:
            index, own = min(named.items())
            raise DeploykitError(
                f"by their order, result {place + 1} would be the next value of {name!r}, but the method returns "
                f"`{own}` as result {index + 1}. {_ADVICE}"
            )
        if not named and name in left and not any(are_close(left[name], x) for x in (feeds[name], results[place])):
            raise DeploykitError(f"the method writes into its argument {name!r}, and does not return that. {_ADVICE}")


def _stem(name: str) -> list[str]:
    return [word for word in name.split("_") if word and word not in _AFFIXES]


def _returned_variables(method: Callable[..., Any], returned: Any) -> Iterator[tuple[int, str]]:
    """Each result's place, with the variable that a `return` gives there. A parameter passed on as it came is none."""
    with suppress(OSError, TypeError, SyntaxError):  # it has no source
        source = inspect.getsource(method.forward if isinstance(method, torch.nn.Module) else method)
        nodes = list(ast.walk(ast.parse(textwrap.dedent(source))))
        assigned = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        for statement in (node for node in nodes if isinstance(node, ast.Return)):
            yield from ((index, own) for index, own in enumerate(_names(statement.value, returned, assigned)) if own)


def _names(expression: ast.expr | None, value: Any, assigned: set[str]) -> list[str]:
    """One for each tensor in the value, as inputs are named: `state_0`. It is empty where there is no variable."""
    if isinstance(expression, ast.Name) and expression.id in assigned:
        return [name for name, _ in flat_results({expression.id: value})]
    items = expression.elts if isinstance(expression, ast.Tuple | ast.List) else []
    if isinstance(value, tuple | list) and len(items) == len(value):
        return [name for item, part in zip(items, value, strict=True) for name in _names(item, part, assigned)]
    return [""] * len(flat_results(value))
