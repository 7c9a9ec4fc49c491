"""The variables that a loop need not carry from one iteration to the next."""

import ast

from deploykit.frontends.pytorch.capture.rewriting.syntax import LOOPS, Block, within


def temporaries_of(function: ast.FunctionDef, outer: set[str]) -> dict[int, tuple[str, ...]]:
    """By each loop's line: the variables that it assigns before it reads them, and that nothing reads later."""
    loops = [node for node in within(function) if isinstance(node, LOOPS)]
    fresh = {loop: _assigned_first(loop) - outer for loop in loops}
    inside = {loop: {node for part in loop.body for node in ast.walk(part)} for loop in loops}
    reads = _reads(function)
    own = {}
    for loop in loops:
        others = [other for other in loops if loop not in inside[other]]
        outlive = {x.id for x in reads if not any(x in inside[other] and x.id in fresh[other] for other in others)}
        own[loop] = fresh[loop] - outlive
    return {
        loop.lineno: tuple(sorted(own[loop].union(*(own[inner] for inner in loops if inner in inside[loop]))))
        for loop in loops
    }


def _assigned_first(loop: ast.For | ast.While) -> set[str]:
    """Those that it assigns, and on no path reads before that."""
    targets = [target for x in within(loop) if isinstance(x, ast.Assign) for target in x.targets]
    own = _assigned(loop.target) if isinstance(loop, ast.For) else set()
    return own.union(*map(_assigned, targets)) - _read_first(loop.body, set(own))


def _read_first(block: Block, assigned: set[str]) -> set[str]:
    """It adds those that it is sure to assign to `assigned`."""
    read: set[str] = set()
    for statement in block:
        if isinstance(statement, ast.If):
            then, otherwise = set(assigned), set(assigned)
            read |= {x.id for x in _reads(statement.test)} - assigned
            read |= _read_first(statement.body, then) | _read_first(statement.orelse, otherwise)
            assigned |= then & otherwise
        else:
            read |= {x.id for x in _reads(statement)} - assigned
            assigned.update(*map(_assigned, statement.targets if isinstance(statement, ast.Assign) else ()))
    return read


def _assigned(node: ast.AST) -> set[str]:
    return {x.id for x in ast.walk(node) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)}


def _reads(node: ast.AST) -> list[ast.Name]:
    nodes = list(ast.walk(node))
    updated = {x.target for x in nodes if isinstance(x, ast.AugAssign)}
    return [x for x in nodes if isinstance(x, ast.Name) and (isinstance(x.ctx, ast.Load) or x in updated)]
