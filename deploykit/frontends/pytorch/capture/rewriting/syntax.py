"""Small tools for Python's syntax trees."""

import ast
from collections.abc import Iterator
from typing import Any

RUNTIME = "_runtime_"  # a name that stands for the module `runtime`
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
LOOPS = (ast.For, ast.While)
Block = list[ast.stmt]


def parsed(statement: str, at: ast.AST | None = None) -> Any:
    node = ast.parse(statement).body[0]
    for each in ast.walk(node) if at else ():
        ast.copy_location(each, at)  # type: ignore[arg-type]
    return node


def name(identifier: str) -> ast.expr:
    return ast.Name(identifier, ast.Load())


def assignment(target: str, value: ast.expr, at: ast.AST) -> ast.stmt:
    return ast.copy_location(ast.Assign([ast.Name(target, ast.Store())], value), at)


def thunk(body: ast.expr, *parameters: str) -> ast.expr:
    arguments = ast.arguments([], [ast.arg(each) for each in parameters], None, [], [], None, [])
    return ast.copy_location(ast.Lambda(arguments, body), body)


def ask(function: str, at: ast.AST, *arguments: ast.expr) -> ast.expr:
    """A call of one of the runtime's functions."""
    callee = ast.Attribute(name(RUNTIME), function, ast.Load())
    call = ast.copy_location(ast.Call(callee, list(arguments), []), at)
    # Python puts a method call on the last line of its attribute.
    callee.lineno = callee.end_lineno = call.lineno
    callee.col_offset = callee.end_col_offset = 0
    return call


def within(node: ast.AST, stop: tuple[type, ...] = SCOPES) -> Iterator[ast.AST]:
    """Its descendants, but not those inside a node of the kinds `stop`."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, stop):
            yield from within(child, stop)


def blocks_of(statement: ast.stmt) -> list[Block]:
    parts = [statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
    return [
        block for part in parts for field in ("body", "orelse", "finalbody") if (block := getattr(part, field, None))
    ]


def is_generator(function: ast.AST) -> bool:
    return any(isinstance(node, ast.Yield | ast.YieldFrom) for node in within(function))


def can_wait(node: ast.AST) -> bool:
    """Whether it means the same inside a lambda."""
    binding = ast.NamedExpr | ast.Yield | ast.YieldFrom
    return not any(isinstance(x, binding) for x in ast.walk(node))
