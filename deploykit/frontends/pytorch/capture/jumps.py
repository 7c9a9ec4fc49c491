"""Turn `return`, `break` and `continue` into assignments, so that each branch of an `if` runs to its end.

    if a:                 if a:
        return x              _result = x
    y = f(x)        ->    else:
    return y                  y = f(x)
                              _result = y

A jump out of a `try`, and a `return` out of a loop, stay as they are.
"""

import ast
import copy
from collections.abc import Callable, Iterator

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
LOOPS = (ast.For, ast.While)
Block = list[ast.stmt]


def without_returns(body: Block, result: str) -> Block:
    def lower(jump: ast.stmt) -> ast.stmt:
        assert isinstance(jump, ast.Return)
        return assignment(result, jump.value or ast.Constant(None), jump)

    return _lowered(body, (ast.Return,), lower)


def without_breaks(body: Block, going: str) -> Block:
    """A `break` sets the variable `going` to False."""

    def lower(jump: ast.stmt) -> ast.stmt:
        is_break = isinstance(jump, ast.Break)
        return assignment(going, ast.Constant(False), jump) if is_break else ast.copy_location(ast.Pass(), jump)

    return _lowered(body, (ast.Break, ast.Continue), lower)


def assignment(name: str, value: ast.expr, at: ast.AST) -> ast.stmt:
    return ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], value), at)


def within(node: ast.AST, stop: tuple[type, ...] = SCOPES) -> Iterator[ast.AST]:
    """Its descendants, but not those inside a node of the kinds `stop`."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, stop):
            yield from within(child, stop)


def always_ends_in(block: Block, kinds: tuple[type, ...]) -> bool:
    last = block[-1] if block else None
    if isinstance(last, ast.If):
        return always_ends_in(last.body, kinds) and always_ends_in(last.orelse, kinds)
    return always_ends_in(last.body, kinds) if isinstance(last, ast.With) else isinstance(last, kinds)


def _lowered(block: Block, kinds: tuple[type, ...], lower: Callable[[ast.stmt], ast.stmt]) -> Block:
    for index, statement in enumerate(block):
        rest = block[index + 1 :]
        if isinstance(statement, kinds):
            return [*block[:index], lower(statement)]
        if not isinstance(statement, ast.If | ast.With):
            continue
        if not any(isinstance(node, kinds) for node in within(statement, (*SCOPES, *LOOPS, ast.Try))):
            continue
        if isinstance(statement, ast.If):
            statement.body, statement.orelse = (
                _lowered(
                    side if always_ends_in(side, (*kinds, ast.Raise)) else side + copy.deepcopy(rest), kinds, lower
                )
                for side in (statement.body, statement.orelse)
            )
            return block[: index + 1]
        if not rest or always_ends_in(statement.body, kinds):
            statement.body = _lowered(statement.body, kinds, lower)
            return block[: index + 1]
    return block
