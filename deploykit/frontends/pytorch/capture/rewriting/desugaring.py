"""Write `assert`, `match`, `except` and a loop's `else` with `if`, so that one kind of branch serves them all."""

import ast
import builtins
import math
import re
from collections.abc import Callable
from typing import Any

import torch

from deploykit.frontends.pytorch.capture.rewriting.syntax import (
    LOOPS,
    RUNTIME,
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
_SETS_A_MODE = re.compile("no_grad|enable_grad|grad_enabled|inference_mode|autocast")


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

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        """In a generator that is stepped through, a `break` of the loop that takes its items is its own `return`."""
        if not isinstance(node.value, ast.Yield | ast.YieldFrom):
            return node
        step = parsed("if (yield): pass\nelse: return", node)
        if isinstance(node.value, ast.Yield):
            step.test = node.value
            return step
        loop = parsed(f"for {(item := self._fresh('item'))} in _: pass", node)
        loop.iter, loop.body, step.test.value = node.value.value, [step], name(item)
        return loop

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
            self.generic_visit(node)
            for item in (item for item in node.items if not _SETS_A_MODE.search(ast.unparse(item))):
                item.context_expr = ask("cleaned_up", node, item.context_expr)
            return node
        attempt = parsed("try: pass\nexcept (): pass", node)
        attempt.body, attempt.handlers[0].type.elts = node.body, manager.args
        node.body, node.items = [attempt], node.items[:-1]
        return self.generic_visit(node) if node.items else self.visit(attempt)

    def visit_Try(self, node: ast.Try) -> Any:
        self.generic_visit(node)
        if not node.finalbody:
            return self._handled(node)
        guarded = parsed(f"with {RUNTIME}.cleaned_up(): pass", node)
        guarded.body = self._handled(node) if node.handlers else node.body
        node.body, node.handlers, node.orelse = [guarded], [], []
        return node

    def _handled(self, node: ast.Try) -> Block:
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
            is_all_that_is_left = not chain and isinstance(node.body[-1], ast.Return)
            chain = test.body if is_all_that_is_left else [test]
        return [body, *chain]

    def visit_Match(self, node: ast.Match) -> Any:
        """One with `*` or `**` in a pattern stays, and needs a plain subject."""
        self.generic_visit(node)
        subject = self._fresh("subject")
        bindings: list[list[str]] = [[] for _ in node.cases]
        tests = [_test_of(case.pattern, subject, own) for case, own in zip(node.cases, bindings, strict=True)]
        if None in tests:
            node.subject = ask("matched", node, node.subject)
            return node
        chain: Block = []
        for case, test, own in reversed(list(zip(node.cases, tests, bindings, strict=True))):
            binding, branch = (parsed(f"if {test}: {'; '.join(x)}", case.pattern) for x in ([*own, "pass"], ["pass"]))
            branch.test = ast.BoolOp(ast.And(), [branch.test, case.guard]) if case.guard else branch.test
            ast.copy_location(branch.test, case.pattern)
            branch.body, branch.orelse = case.body, chain
            chain = [binding, branch] if own else [branch]
        return [assignment(subject, node.subject, node), *chain]


def without_walruses(block: Block, declared: set[str]) -> Block:
    """A part of `and`, `or` or `a if b else c` may run inside a lambda, whose `:=` would assign its own variable."""
    assigned: dict[str, ast.stmt] = {}

    class Lowering(ast.NodeTransformer):
        depth = 0

        def visit(self, node: ast.AST) -> Any:
            if isinstance(node, SCOPES):
                return node
            may_wait = isinstance(node, ast.BoolOp | ast.IfExp)
            self.depth += may_wait
            self.generic_visit(node)
            self.depth -= may_wait
            if not isinstance(node, ast.NamedExpr) or not self.depth or node.target.id in declared:
                return node
            assigned[node.target.id] = parsed(f"{node.target.id}: ...", node)  # which keeps it a local variable
            return ask("assigned", node, thunk(ast.copy_location(name(node.target.id), node)), node.value)

    lowered = [Lowering().visit(statement) for statement in block]
    return [*assigned.values(), *lowered]


def _test_of(pattern: ast.pattern, subject: str, bindings: list[str]) -> str | None:
    """It adds the assignments of the names that the pattern captures."""
    match pattern:
        case ast.MatchValue(value):
            return f"{subject} == {ast.unparse(value)}"
        case ast.MatchSingleton(value):
            return f"{subject} is {value}"
        case ast.MatchAs(inner, captured):
            bindings += [f"{captured} = {subject}"] if captured else []
            return _test_of(inner, subject, bindings) if inner else "True"
        case ast.MatchOr(patterns):
            captures: list[str] = []
            tests = [_test_of(each, subject, captures) for each in patterns]
            return None if None in tests or captures else f"({' or '.join(map(str, tests))})"
        case ast.MatchSequence(patterns):
            kind = [f"{RUNTIME}.is_sequence({subject}, {len(patterns)})"]
            parts = [(each, f"{subject}[{place}]") for place, each in enumerate(patterns)]
        case ast.MatchMapping(keys, patterns, None):
            kind = [f"{RUNTIME}.is_mapping({subject})", *(f"{ast.unparse(key)} in {subject}" for key in keys)]
            parts = [(each, f"{subject}[{ast.unparse(key)}]") for key, each in zip(keys, patterns, strict=True)]
        case ast.MatchClass(named, in_order, fields, patterns):
            own = ast.unparse(named)
            kind = [f"isinstance({subject}, {own})", *(f"hasattr({subject}, '{field}')" for field in fields)]
            parts = [(each, f"{RUNTIME}.field_at({subject}, {own}, {n})") for n, each in enumerate(in_order)]
            parts += [(each, f"{subject}.{field}") for field, each in zip(fields, patterns, strict=True)]
        case _:
            return None
    tests = [_test_of(each, part, bindings) for each, part in parts]
    return None if None in tests else " and ".join(map(str, [*kind, *tests]))


def _marking_breaks(block: Block, finished: str) -> Block:
    result: Block = []
    for statement in block:
        for inner in () if isinstance(statement, (*LOOPS, *SCOPES)) else blocks_of(statement):
            inner[:] = _marking_breaks(inner, finished)
        result += [parsed(f"{finished} = False", statement)] if isinstance(statement, ast.Break) else []
        result.append(statement)
    return result
