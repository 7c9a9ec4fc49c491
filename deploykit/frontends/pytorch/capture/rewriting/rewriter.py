"""Rewrite a function so that its control flow asks `runtime` what to do. Its lines keep their numbers.

    for t in range(n):            for t in _runtime_.iterations(_runtime_.callee(range)(n), "_going_1", ("t",)):
        if x[t] > 0:        ->        _own_2 = _runtime_.branch(_runtime_.indexable(x)[t] > 0)
            h = h + 1                 with _own_2:
                                          if _own_2.then():
                                              h = h + 1
                                      with _own_2:
                                          if _own_2.otherwise():
                                              pass
                                      _own_2.merge()

The body runs inside `_runtime_.scope`, with a lambda that names every variable. Through its closure, the runtime reads
and assigns them. Any code may pause a generator in the middle of its statements, so only its expressions are followed,
unless `loops` is to step through it.
"""

import ast
import copy
import itertools
from typing import Any

from deploykit.frontends.pytorch.capture.rewriting.desugaring import Desugarer, without_walruses
from deploykit.frontends.pytorch.capture.rewriting.jumps import without_breaks, without_returns
from deploykit.frontends.pytorch.capture.rewriting.syntax import (
    RUNTIME,
    Block,
    ask,
    assignment,
    blocks_of,
    can_wait,
    is_generator,
    name,
    parsed,
    thunk,
    within,
)
from deploykit.frontends.pytorch.capture.rewriting.temporaries import temporaries_of

RESULT = "_result_"
_MOST_BLOCKS = 12  # Python allows 20 of `with`, `try` and loops inside each other
_COMPARISONS = {ast.Eq: "equal", ast.NotEq: "unequal", ast.Is: "identical", ast.In: "contained"}
_ORDERS = {ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"}
_NEGATED = {ast.IsNot: ast.Is, ast.NotIn: ast.In}


class Rewriter(ast.NodeTransformer):
    def __init__(self, stepped: ast.FunctionDef | None, class_name: str) -> None:
        self._stepped, self._class_name, self._serials = stepped, class_name, itertools.count(1)
        self._temporaries: dict[int, tuple[str, ...]] = {}
        self._in_generator, self._depth = False, 0

    def _fresh(self, stem: str) -> str:
        """Those with the stem `own` are no variables of the function's."""
        return f"_{stem}_{next(self._serials)}_"

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        outer, self._class_name = self._class_name, node.name
        node.body = [self.visit(x) if isinstance(x, ast.FunctionDef | ast.ClassDef) else x for x in node.body]
        self._class_name = outer
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        outer, node.args = (self._in_generator, self._depth), self.visit(node.args)
        _name_supers(node)
        self._in_generator, self._depth = is_generator(node) and node is not self._stepped, 0
        if self._in_generator:
            node.body = self._block(node.body)
        else:
            declarations = take_declarations(node)
            declared = {x for each in declarations for x in each.names}
            node.body = Desugarer(self._fresh).block(node.body)
            node.body = without_walruses(node.body, declared)
            ast.fix_missing_locations(node)
            self._temporaries |= temporaries_of(node, declared)
            body = self._block(without_returns(node.body, RESULT, self._fresh))
            scope = parsed(f"with _: {RESULT} = {RUNTIME}.UNUSED", node)
            scope.body += [*body, parsed(f"return {RESULT}", node)]
            names = {x.id for x in ast.walk(scope) if isinstance(x, ast.Name)} | {x.arg for x in node.args.args}
            names = {x for x in names if x not in (RUNTIME, "super", "__class__") and not x.startswith("_own_")}
            variables = ast.copy_location(ast.Tuple(list(map(name, sorted(names))), ast.Load()), node)
            scope.items[0].context_expr = ask("scope", node, thunk(variables))
            node.body = [*declarations, scope]
        self._in_generator, self._depth = outer
        return node

    def visit_If(self, node: ast.If) -> Any:
        if self._in_generator:
            return self._decided(node)
        own, is_guarded = self._fresh("own"), self._depth < _MOST_BLOCKS
        statements = [assignment(own, ask("branch", node.test, self._test(node.test)), node)]
        for step, block in (("then", node.body), ("otherwise", node.orelse)):
            guard, side = parsed(f"with {own}: pass", node.test), parsed(f"if {own}.{step}(): pass", node.test)
            side.body, guard.body = self._block(block, is_guarded), [side]
            statements.append(guard if is_guarded else side)
        return [*statements, parsed(f"{own}.merge()", node.test)]

    def visit_For(self, node: ast.For) -> Any:
        if self._in_generator:
            self.generic_visit(node)
            node.iter = ask("plain", node, node.iter)
            return node
        return self._loop(node, "iterations", node.target, self.visit(node.iter))

    def visit_While(self, node: ast.While) -> Any:
        if self._in_generator:
            return self._decided(node)
        return self._loop(node, "repeats", ast.Name(self._fresh("own"), ast.Store()), thunk(self._test(node.test)))

    def visit_YieldFrom(self, node: ast.YieldFrom) -> ast.AST:
        node.value = ask("plain", node, self.visit(node.value))
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        """In a generator."""
        return ast.copy_location(ast.Expr(ask("asserted", node, self._test(node.test))), node)

    def visit_Try(self, node: ast.Try) -> Any:
        """Only in a generator has it kept its handlers."""
        self.generic_visit(node)
        return [ast.copy_location(ast.Expr(ask("step_through", node)), node), node] if node.handlers else node

    def visit_match_case(self, node: ast.match_case) -> ast.AST:
        """A pattern only looks like an expression."""
        node.guard, node.body = node.guard and self.visit(node.guard), self._block(node.body)
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        target = node.targets[0]
        if isinstance(target, ast.Tuple | ast.List) and not isinstance(node.value, ast.Tuple):
            star = next((n for n, x in enumerate(target.elts) if isinstance(x, ast.Starred)), None)
            if node.targets[1:]:
                node.value = ask("plain", node, node.value)
                return node
            node.value = ask("unpacked", node, node.value, ast.Constant(len(target.elts)), ast.Constant(star))
            target.elts = [x.value if isinstance(x, ast.Starred) else x for x in target.elts]
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        """A subscript's own assignment sees to what it is given."""
        if isinstance(node.op, ast.BitOr | ast.Add) and not isinstance(node.value, ast.Constant):
            node.value = ask("merged_in", node, node.value)
        if isinstance(node.target, ast.Attribute):
            node.target, node.value = self._slot(node.target), self.visit(node.value)
            return node
        if isinstance(node.target, ast.Subscript) or isinstance(node.value, ast.Constant):
            return self.generic_visit(node)
        target = self.visit(parsed(ast.unparse(node.target), node).value)
        before, after = (ast.copy_location(ast.Expr(ask(x, node, target)), node) for x in ("merged_in", "extended"))
        is_merge, is_sum = isinstance(node.op, ast.BitOr), isinstance(node.op, ast.Add)
        return [*[before] * is_merge, self.generic_visit(node), *[after] * is_sum]

    def visit_ListComp(self, node: ast.ListComp) -> ast.AST:
        return self._gathering(node, ast.List([], ast.Load()), ask("gather", node.elt, self.visit(node.elt)))

    def visit_DictComp(self, node: ast.DictComp) -> ast.AST:
        step = ask("gather_at", node.key, self.visit(node.key), self.visit(node.value))
        return self._gathering(node, ast.Dict([], []), step)

    def _gathering(self, node: ast.ListComp | ast.DictComp, empty: ast.expr, step: ast.expr) -> ast.AST:
        """A generator keeps its loop or its branch open while the step is taken."""
        generators = []
        for each in node.generators:
            generators.append(
                ast.comprehension(each.target, ask("iterations", each.iter, self.visit(each.iter)), [], 0)
            )
            for test in each.ifs:
                target = ast.Name(self._fresh("own"), ast.Store())
                generators.append(ast.comprehension(target, ask("guarded", test, self._test(test)), [], 0))
        steps = ast.copy_location(ast.ListComp(step, generators), node)
        return ask("gathered", node, ask("start_gathering", node, empty), steps)

    def visit_GeneratorExp(self, node: ast.GeneratorExp) -> ast.AST:
        if not can_wait(node):
            return self._plain_comprehension(node)
        sequence, own = node.generators[0].iter, self._fresh("own")
        node.generators[0].iter = ast.copy_location(name(own), sequence)
        eager = self.visit(ast.copy_location(ast.ListComp(*copy.deepcopy((node.elt, node.generators))), node))
        is_nested, has_filter = (ast.Constant(bool(x)) for x in (node.generators[1:], node.generators[0].ifs))
        lazy = self._plain_comprehension(node)
        return ask("generated", node, self.visit(sequence), thunk(lazy, own), thunk(eager, own), is_nested, has_filter)

    def _plain_comprehension(self, node: Any) -> Any:
        self.generic_visit(node)
        for each in node.generators:
            each.iter = ask("plain", each.iter, each.iter)
        return node

    def visit_SetComp(self, node: ast.SetComp) -> ast.AST:
        return ask("as_set", node, self.visit(ast.copy_location(ast.ListComp(node.elt, node.generators), node)))

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if spreads := bool(node.keywords) and node.keywords[-1].arg is None:
            node.keywords[-1].arg = "_spread_"
        self.generic_visit(node)
        if not _is_ours(getattr(node.func, "value", None)):
            node.func = ask("callee", node.func, node.func)
        if spreads:
            node.func = ask("spreading", node.func, node.func)
        return node

    def visit_List(self, node: ast.List | ast.Tuple) -> ast.AST:
        self.generic_visit(node)
        stars: Any = tuple(isinstance(x, ast.Starred) for x in node.elts)
        if not any(stars) or not isinstance(node.ctx, ast.Load):
            return node
        parts = [x.value if isinstance(x, ast.Starred) else x for x in node.elts]
        return ask("displayed", node, type(node)([], ast.Load()), ast.Constant(stars), *parts)

    visit_Tuple = visit_List

    def visit_keyword(self, node: ast.keyword) -> ast.AST:
        self.generic_visit(node)
        node.value = node.value if node.arg else ask("merged_in", node.value, node.value)
        return node

    def visit_Dict(self, node: ast.Dict) -> ast.AST:
        self.generic_visit(node)
        node.values = [x if key else ask("merged_in", x, x) for key, x in zip(node.keys, node.values, strict=True)]
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if isinstance(node.ctx, ast.Del):
            return self._slot(node)
        self._visit_parts(node)
        if isinstance(node.ctx, ast.Store):
            node.value = ask("assignable", node, node.value, self._mangled(node.attr))
            return node
        return node if _is_ours(node.value) else ask("attribute", node, node.value, self._mangled(node.attr))

    def _slot(self, node: ast.Attribute) -> ast.Attribute:
        """For `+=` and `del`, which fail where the attribute is unset."""
        self._visit_parts(node)
        slot = ask("AttributeTarget", node, node.value, self._mangled(node.attr))
        return ast.copy_location(ast.Attribute(slot, "value", node.ctx), node)

    def _mangled(self, attribute: str) -> ast.expr:
        owner = self._class_name.lstrip("_") if attribute.startswith("__") and not attribute.endswith("__") else ""
        return ast.Constant(f"_{owner}{attribute}" if owner else attribute)

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self._visit_parts(node)
        node.value = ask("indexable", node, node.value)
        return node

    def _visit_parts(self, node: ast.Attribute | ast.Subscript) -> None:
        """`spans[-1][1] = t` changes an item."""
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Store) and isinstance(node.value, ast.Subscript):
            indexable: Any = node.value.value
            indexable.func.attr = "with_changing_items"

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        is_repeat = isinstance(node.op, ast.Mult) and isinstance(node.left, ast.List)
        self.generic_visit(node)
        if isinstance(node.op, ast.Mod):
            node.left = ask("as_template", node, node.left)
        if isinstance(node.op, ast.BitOr):
            node.left, node.right = (ask("merged_in", node, x) for x in (node.left, node.right))
        if is_repeat:
            return ask("repeated", node, node.left, node.right)
        return ask("extended", node, node) if isinstance(node.op, ast.Add | ast.Mult) else node

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.AST:
        fields, values = [x for x in node.values if isinstance(x, ast.FormattedValue)], {}
        for field in fields:
            own = self._fresh("own")
            values[own], field.value = self.visit(field.value), name(own)
        return ask("formatted", node, thunk(node, *values), *values.values())

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        if not can_wait(node.body) or not can_wait(node.orelse):
            return self.generic_visit(node)
        return ask("choose", node, self._test(node.test), thunk(self.visit(node.body)), thunk(self.visit(node.orelse)))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        return self._connective(node, self.visit)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return ask("negated", node, self._test(node.operand))
        return self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        if not node.ops[1:]:
            return _comparison(node, node.left, node.ops[0], node.comparators[0])
        if not all(map(can_wait, node.comparators)):
            return node
        a, b = self._fresh("own"), self._fresh("own")
        tests = [thunk(_comparison(node, name(a), op, name(b)), a, b) for op in node.ops]
        links = [ast.Tuple([test, thunk(x)], ast.Load()) for test, x in zip(tests, node.comparators, strict=True)]
        return ask("chained", node, node.left, *links)

    def _test(self, node: ast.expr) -> ast.expr:
        """An expression of which only the truth counts."""
        if isinstance(node, ast.BoolOp):
            return self._connective(node, lambda part: ask("truth", part, self._test(part)))
        return self.visit(node)

    def _connective(self, node: ast.BoolOp, visit: Any) -> ast.expr:
        if not all(map(can_wait, node.values[1:])):
            return self.generic_visit(node)  # type: ignore[return-value]
        first, *rest = map(visit, node.values)
        return ask("both" if isinstance(node.op, ast.And) else "either", node, first, *map(thunk, rest))

    def _decided(self, node: ast.If | ast.While) -> ast.AST:
        self.generic_visit(node)
        node.test = ask("decided", node.test, node.test)
        return node

    def _loop(self, node: ast.For | ast.While, kind: str, target: ast.expr, subject: ast.expr) -> Block:
        going, loop = self._fresh("going"), parsed("for _ in _: pass", node)
        loop.target, loop.body = target, self._block(without_breaks(node.body, going, self._fresh), is_nested=True)
        made = {x.id for x in ast.walk(loop) if isinstance(x, ast.Name) and x.id.startswith("_going_")} - {going}
        temporaries: Any = (*self._temporaries.get(node.lineno, ()), *sorted(made))
        loop.iter = ask(kind, subject, subject, ast.Constant(going), ast.Constant(temporaries))
        return [parsed(f"{going} = True", node), loop]

    def _block(self, block: Block, is_nested: bool = False) -> Block:
        self._depth += is_nested
        results = [self.visit(statement) for statement in block]
        self._depth -= is_nested
        return [x for result in results for x in (result if isinstance(result, list) else [result])] or [ast.Pass()]


def _is_ours(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Name) and node.id.startswith((RUNTIME, "_own_"))


def _comparison(at: ast.AST, left: ast.expr, op: ast.cmpop, right: ast.expr) -> ast.expr:
    if type(op) in _NEGATED:
        return ask("negated", at, _comparison(at, left, _NEGATED[type(op)](), right))
    if type(op) in _COMPARISONS:
        return ask(_COMPARISONS[type(op)], at, left, right)
    return ask("ordered", at, ast.Constant(_ORDERS[type(op)]), left, right)


def _name_supers(function: ast.FunctionDef) -> None:
    """`super()` finds its arguments in the frame, and a part of an expression may run in a lambda."""
    first = [each.arg for each in (*function.args.posonlyargs, *function.args.args)][:1]
    for node in within(function):
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "super" and first and not node.args:
            node.args = [ast.copy_location(name(each), node) for each in ("__class__", *first)]


def take_declarations(function: ast.FunctionDef) -> list[Any]:
    """`global` and `nonlocal` must come first, and statements are about to be copied."""
    found = [node for node in within(function) if isinstance(node, ast.Global | ast.Nonlocal)]
    for statement in [function, *(node for node in within(function) if isinstance(node, ast.stmt))]:
        for block in blocks_of(statement):
            block[:] = [parsed("pass", each) if each in found else each for each in block]
    return found
