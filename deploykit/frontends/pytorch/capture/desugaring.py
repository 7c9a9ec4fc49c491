"""Write `assert`, `match`, `except` and a loop's `else` with `if`, so that one kind of branch serves them all."""

import ast
import builtins
import math
from collections.abc import Callable
from typing import Any

import torch

from deploykit.frontends.pytorch.capture.syntax import (
    LOOPS,
    SCOPES,
    Block,
    ask,
    assignment,
    blocks_of,
    can_wait,
    name,
    parsed,
    thunk,
    within,
)

_PURE = {x for owner in (builtins, math, torch, torch.Tensor) for x in dir(owner) if not x.endswith("_")} - {"next"}
_PURE -= {"add", "put", "take", "apply", "select", "reset", "step"}  # as likely to be the user's own methods


class Desugarer(ast.NodeTransformer):
    """Of one function's own statements."""

    def __init__(self, fresh: Callable[[str], str]) -> None:
        self._fresh = fresh

    def visit(self, node: ast.AST) -> Any:
        return node if isinstance(node, (*SCOPES, ast.expr)) else super().visit(node)

    def block(self, statements: Block) -> Block:
        return self.generic_visit(ast.Module(statements, [])).body  # type: ignore[attr-defined]

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        check = parsed("if _: pass\nelse: raise AssertionError", node)
        check.test = node.test
        return check if __debug__ else parsed("pass", node)

    def visit_For(self, node: ast.For | ast.While) -> Block:
        self.generic_visit(node)
        if not node.orelse:
            return [node]
        finished, after = self._fresh("finished"), node.orelse
        node.body, node.orelse = _marking_breaks(node.body, finished), []
        return [parsed(f"{finished} = True", node), node, ast.copy_location(ast.If(name(finished), after, []), node)]

    def visit_While(self, node: ast.While) -> Block:
        """A rolled loop evaluates its test more often than Python does, so one with effects moves inside."""
        statements = self.visit_For(node)
        calls = [x.func for x in ast.walk(node.test) if isinstance(x, ast.Call)]
        is_own = any(isinstance(x, ast.Attribute) and getattr(x.value, "id", "") == "self" for x in calls)
        if (
            is_own
            or not can_wait(node.test)
            or any(getattr(x, "attr", getattr(x, "id", "")) not in _PURE for x in calls)
        ):
            leave = parsed("if _: pass\nelse: break", node)
            leave.test, node.test = node.test, ast.copy_location(ast.Constant(True), node.test)
            node.body.insert(0, leave)
        return statements

    def visit_With(self, node: ast.With) -> Any:
        """`suppress` is an `except`."""
        manager = node.items[-1].context_expr
        if not isinstance(manager, ast.Call) or ast.unparse(manager.func) not in ("suppress", "contextlib.suppress"):
            return self.generic_visit(node)
        attempt = parsed("try: pass\nexcept (): pass", node)
        attempt.body, attempt.handlers[0].type.elts = node.body, manager.args
        node.body, node.items = [attempt], node.items[:-1]
        return self.generic_visit(node) if node.items else self.visit(attempt)

    def visit_Try(self, node: ast.Try) -> Any:
        self.generic_visit(node)
        if not node.handlers:
            return node
        attempt = self._fresh("own")
        body, chain = parsed(f"with _ as {attempt}: pass", node), node.orelse
        kinds = [thunk(handler.type or parsed("BaseException", node).value) for handler in node.handlers]
        body.items[0].context_expr, body.body = ask("Attempt", node, *kinds), node.body
        for place, handler in reversed(list(enumerate(node.handlers))):
            for inner in within(handler):
                if isinstance(inner, ast.Raise) and inner.exc is None:
                    inner.exc = parsed(f"{attempt}.error", inner).value
            test = parsed(f"if {attempt}.caught({place}): {handler.name or '_'} = {attempt}.error", handler)
            test.body, test.orelse = test.body[: bool(handler.name)] + handler.body, chain
            chain = [test]
        if not node.finalbody:
            return [body, *chain]
        node.body, node.handlers, node.orelse = [body, *chain], [], []
        return node

    def visit_Match(self, node: ast.Match) -> Any:
        """One with other patterns than values stays, and needs a plain subject."""
        self.generic_visit(node)
        subject = self._fresh("subject")
        tests = [_test_of(case.pattern, subject) for case in node.cases]
        if None in tests:
            node.subject = ask("plain", node, node.subject)
            return node
        chain: Block = []
        for case, test in reversed(list(zip(node.cases, tests, strict=True))):
            branch = parsed(f"if {test}: pass", case.pattern)
            branch.test = ast.BoolOp(ast.And(), [branch.test, case.guard]) if case.guard else branch.test
            ast.copy_location(branch.test, case.pattern)
            branch.body, branch.orelse = case.body, chain
            chain = [branch]
        return [assignment(subject, node.subject, node), *chain]


def _test_of(pattern: ast.pattern, subject: str) -> str | None:
    match pattern:
        case ast.MatchValue(value):
            return f"{subject} == {ast.unparse(value)}"
        case ast.MatchSingleton(value):
            return f"{subject} is {value}"
        case ast.MatchAs(None, None):
            return "True"
        case ast.MatchOr(patterns):
            tests = [_test_of(each, subject) for each in patterns]
            return None if None in tests else " or ".join(map(str, tests))
    return None


def _marking_breaks(block: Block, finished: str) -> Block:
    result: Block = []
    for statement in block:
        for inner in () if isinstance(statement, (*LOOPS, *SCOPES)) else blocks_of(statement):
            inner[:] = _marking_breaks(inner, finished)
        result += [parsed(f"{finished} = False", statement)] if isinstance(statement, ast.Break) else []
        result.append(statement)
    return result
