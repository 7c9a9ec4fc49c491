"""Turn `return`, `break` and `continue` into assignments, so that each side of an `if` runs to its end.

    if a:                 if a:
        return x              _result = x
    y = f(x)        ->    else:
    return y                  y = f(x)
                              _result = y

A jump out of a `with`, a `try` or a loop also sets a flag, which guards the statements after that.
"""

import ast
import copy
from collections.abc import Callable

from deploykit.frontends.pytorch.capture.rewriting.syntax import (
    LOOPS,
    SCOPES,
    Block,
    assignment,
    blocks_of,
    parsed,
    within,
)

Lower = Callable[[ast.stmt], Block]


def without_returns(body: Block, result: str, fresh: Callable[[str], str]) -> Block:
    def lower(jump: ast.stmt) -> Block:
        assert isinstance(jump, ast.Return)
        return [assignment(result, jump.value or ast.Constant(None), jump)]

    return _lowered([*body, parsed("return", body[-1])], (ast.Return,), lower, fresh)


def without_breaks(body: Block, going: str, fresh: Callable[[str], str]) -> Block:
    """A `break` sets the variable `going` to False."""

    def lower(jump: ast.stmt) -> Block:
        return [parsed(f"{going} = False" if isinstance(jump, ast.Break) else "pass", jump)]

    return _lowered(body, (ast.Break, ast.Continue), lower, fresh)


def _lowered(block: Block, kinds: tuple[type, ...], lower: Lower, fresh: Callable[[str], str]) -> Block:
    stops = SCOPES if ast.Return in kinds else (*SCOPES, *LOOPS)
    for index, statement in enumerate(block):
        done, rest = block[:index], block[index + 1 :]
        if isinstance(statement, kinds):
            return [*done, *lower(statement)]
        if isinstance(statement, stops) or not any(isinstance(node, kinds) for node in within(statement, stops)):
            continue
        if isinstance(statement, ast.If):
            for side in (statement.body, statement.orelse):
                side[:] = _lowered(
                    side if _always_ends(side, kinds) else side + copy.deepcopy(rest), kinds, lower, fresh
                )
            return [*done, statement]
        flag = fresh("jumped")

        def flagged(jump: ast.stmt, flag: str = flag) -> Block:
            return [*lower(jump), parsed(f"{flag} = True", jump)]

        for inner in blocks_of(statement):
            is_loop = isinstance(statement, LOOPS)
            inner[:] = _breaking(inner, flagged, flag) if is_loop else _lowered(inner, kinds, flagged, fresh)
        after = parsed(f"if not {flag}: pass", statement)
        after.body = _lowered(rest, kinds, lower, fresh) or after.body
        return [*done, parsed(f"{flag} = False", statement), statement, *[after] * bool(rest)]
    return block


def _breaking(body: Block, lower: Lower, flag: str) -> Block:
    """A loop's body, in which each `return` leaves this loop and those inside it."""
    result: Block = []
    for statement in body:
        if isinstance(statement, ast.Return):
            return [*result, *lower(statement), parsed("break", statement)]
        result.append(statement)
        if not isinstance(statement, SCOPES) and any(isinstance(node, ast.Return) for node in within(statement)):
            for inner in blocks_of(statement):
                inner[:] = _breaking(inner, lower, flag)
            result += [parsed(f"if {flag}: break", statement)] if isinstance(statement, LOOPS) else []
    return result


def _always_ends(block: Block, kinds: tuple[type, ...]) -> bool:
    last = block[-1] if block else None
    if isinstance(last, ast.If):
        return _always_ends(last.body, kinds) and _always_ends(last.orelse, kinds)
    return isinstance(last, (*kinds, ast.Raise))
