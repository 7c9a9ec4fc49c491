"""Rewrite a function so that its control flow asks `runtime` what to do. Its lines keep their numbers.

    for t in range(n):            for t in _runtime.trips(_runtime.callee(range)(n), _scope, "_going_1", ("t",)):
        if x[t] > 0:        ->        _branch_2 = _runtime.branch(_runtime.indexable(x)[t] > 0, _scope)
            h = h + 1                 if _branch_2.then():
                                          h = h + 1
                                      if _branch_2.otherwise():
                                          pass
                                      _branch_2.merge()

`_scope` is a lambda that names every variable. Through its closure, the runtime reads and assigns them.
"""

import ast
import copy
import itertools
import linecache
from functools import lru_cache
from types import CellType, CodeType, FunctionType
from typing import Any

from deploykit.frontends.pytorch.capture.jumps import (
    LOOPS,
    Block,
    always_ends_in,
    assignment,
    within,
    without_breaks,
    without_returns,
)

RUNTIME, SCOPE, RESULT = "_runtime_", "_scope_", "_result_"
_EAGER_CONSUMERS = ("list", "tuple", "sum", "zip")  # of a generator expression


def rewritten(function: FunctionType, runtime: Any) -> FunctionType:
    """The function itself if it is a generator, or if its source cannot be found."""
    code = function.__code__
    if RUNTIME in code.co_freevars:
        return function
    new = _rewritten_code(code, code.co_filename, "".join(linecache.getlines(code.co_filename, function.__globals__)))
    if new is None:
        return function
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True)) | {RUNTIME: CellType(runtime)}
    closure = tuple(cells.get(name) or CellType() for name in new.co_freevars)
    result = FunctionType(new, function.__globals__, function.__name__, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    return result


@lru_cache(1024)
def _rewritten_code(code: CodeType, file: str, source: str) -> CodeType | None:
    found = _definitions(source).get((code.co_firstlineno, code.co_name), [])
    if len(found) != 1 or _is_generator(found[0]):
        return None
    definition = copy.deepcopy(found[0])
    if isinstance(definition, ast.Lambda):
        function = _parsed("def _lambda(): return")
        function.args, function.body[0].value = definition.args, definition.body
        definition = ast.copy_location(function, definition)
        ast.copy_location(function.body[0], definition)
    definition.decorator_list = []
    # The outer function declares the free variables. The class gives `super()` and private names their meaning.
    *outer, _ = ["_", *code.co_qualname.split(".")]
    classes = [name for name, after in itertools.pairwise([*outer, ""]) if "<" not in name + after]
    factory = _parsed(f"def factory({', '.join([RUNTIME, *code.co_freevars])}):\n class {classes[-1]}: pass")
    factory.body[0].body = [_Rewriter().visit(definition)]
    # The function may name its own class, which is a global and not this one.
    if classes[-1] not in code.co_freevars:
        factory.body.insert(0, ast.Global([classes[-1]]))
    compiled = compile(ast.fix_missing_locations(ast.Module([factory], [])), file, "exec", dont_inherit=True)
    for name in ("factory", classes[-1], definition.name):
        compiled = next(x for x in compiled.co_consts if isinstance(x, CodeType) and x.co_name == name)
    return compiled


@lru_cache(64)
def _definitions(source: str) -> dict[tuple[int, str], list[Any]]:
    """By first line and name, as a code object has them."""
    found: dict[tuple[int, str], list[Any]] = {}
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError:  # the file has changed since it was imported
        return found
    for node in nodes:
        if isinstance(node, ast.FunctionDef):
            line = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
            found.setdefault((line, node.name), []).append(node)
        elif isinstance(node, ast.Lambda):
            found.setdefault((node.lineno, "<lambda>"), []).append(node)
    return found


class _Rewriter(ast.NodeTransformer):
    def __init__(self) -> None:
        self._serials = itertools.count(1)
        self._temporaries: dict[int, tuple[str, ...]] = {}

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        if _is_generator(node):
            return node
        self._temporaries |= _temporaries(node)
        body = self._block([assignment(RESULT, ast.Constant(None), node), *without_returns(node.body, RESULT)])
        node.body = [*body, ast.copy_location(ast.Return(_name(RESULT)), node)]
        names = {x.id for x in ast.walk(node) if isinstance(x, ast.Name)} | {x.arg for x in node.args.args}
        names = {name for name in names if name not in (RUNTIME, SCOPE, "super") and not name.startswith("_branch_")}
        node.body.insert(0, assignment(SCOPE, _thunk(ast.Tuple(list(map(_name, sorted(names))), ast.Load())), node))
        return node

    def visit_Return(self, node: ast.Return) -> ast.AST:
        node.value = _ask("returned", node, self.visit(node.value or ast.Constant(None)), _name(SCOPE))
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        """The model has passed it on real inputs, and it changes no result."""
        return ast.copy_location(ast.Pass(), node) if _can_wait(node) else node

    def visit_If(self, node: ast.If) -> Block:
        name = f"_branch_{next(self._serials)}"
        raises = [ast.Constant(always_ends_in(side, (ast.Raise,))) for side in (node.body, node.orelse)]
        start = assignment(name, _ask("branch", node.test, self.visit(node.test), _name(SCOPE), *raises), node)
        then, otherwise, merge = (_parsed(f"{name}.{step}()", node.test) for step in ("then", "otherwise", "merge"))
        sides = [ast.If(then.value, self._block(node.body), []), ast.If(otherwise.value, self._block(node.orelse), [])]
        return [start, *(ast.copy_location(side, node) for side in sides), merge]

    def visit_For(self, node: ast.For) -> Block:
        return self._loop(node, "trips", node.target, self.visit(node.iter))

    def visit_While(self, node: ast.While) -> Any:
        if not _can_wait(node.test):
            return self.generic_visit(node)
        return self._loop(node, "repeats", ast.Name("_branch_0", ast.Store()), _thunk(self.visit(node.test)))

    def _loop(self, node: ast.For | ast.While, kind: str, target: ast.expr, subject: ast.expr) -> Block:
        going = f"_going_{next(self._serials)}"
        temporaries: Any = self._temporaries.get(node.lineno, ())
        trips = _ask(kind, subject, subject, _name(SCOPE), ast.Constant(going), ast.Constant(temporaries))
        loop = _parsed("for _ in _: pass", node)
        loop.target, loop.iter, loop.body = target, trips, self._block(without_breaks(node.body, going))
        after = self.visit(ast.copy_location(ast.If(_name(going, node), node.orelse, []), node)) if node.orelse else []
        return [assignment(going, ast.Constant(True), node), loop, *after]

    def visit_ListComp(self, node: ast.ListComp) -> ast.AST:
        self.generic_visit(node)
        for generator in node.generators:
            generator.iter = _ask("gather_over", generator.iter, generator.iter, _name(SCOPE))
        node.elt = _ask("gather", node.elt, node.elt)
        return _ask("gathered", node, _ask("start_gathering", node), node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if isinstance(node.func, ast.Name) and node.func.id in _EAGER_CONSUMERS:
            for argument in node.args:
                if isinstance(argument, ast.Starred):
                    argument.value = _as_list(argument.value)
            node.args = node.args if node.func.id == "zip" else list(map(_as_list, node.args))
        self.generic_visit(node)
        node.func = _ask("callee", node.func, node.func)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        node.value = _ask("indexable", node, node.value)
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        is_repeat = isinstance(node.op, ast.Mult) and isinstance(node.left, ast.List)
        self.generic_visit(node)
        return _ask("repeated", node, node.left, node.right) if is_repeat else node

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        self.generic_visit(node)
        if not _can_wait(node.body) or not _can_wait(node.orelse):
            return node
        return _ask("choose", node, node.test, _thunk(node.body), _thunk(node.orelse))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        if not _can_wait(node):
            return node
        return _ask("both" if isinstance(node.op, ast.And) else "either", node, *map(_thunk, node.values))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _ask("negated", node, node.operand) if isinstance(node.op, ast.Not) else node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if len(node.ops) > 1:
            sides = itertools.pairwise([node.left, *node.comparators])
            links = [ast.Compare(copy.deepcopy(a), [op], [b]) for op, (a, b) in zip(node.ops, sides, strict=True)]
            return self.visit(
                ast.copy_location(ast.BoolOp(ast.And(), [ast.copy_location(x, node) for x in links]), node)
            )
        self.generic_visit(node)
        if not isinstance(node.ops[0], ast.Eq | ast.NotEq):
            return node
        return _ask("equal" if isinstance(node.ops[0], ast.Eq) else "unequal", node, node.left, node.comparators[0])

    def _block(self, block: Block) -> Block:
        results = [self.visit(statement) for statement in block]
        return [x for result in results for x in (result if isinstance(result, list) else [result])] or [ast.Pass()]


def _temporaries(function: ast.FunctionDef) -> dict[int, tuple[str, ...]]:
    """By each loop's line: the variables that a trip assigns before it reads them, and that nothing reads later."""
    loops = [node for node in within(function) if isinstance(node, LOOPS)]
    fresh = {loop: _assigned_first(loop) for loop in loops}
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
    fresh = _assigned(loop.target) if isinstance(loop, ast.For) else set()
    read: set[str] = set()
    for statement in loop.body:
        read |= {name.id for name in _reads(statement)}
        if isinstance(statement, ast.Assign | ast.AnnAssign):
            fresh |= _assigned(statement) - read
    return fresh


def _assigned(node: ast.AST) -> set[str]:
    return {x.id for x in ast.walk(node) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)}


def _reads(node: ast.AST) -> list[ast.Name]:
    nodes = list(ast.walk(node))
    updated = {x.target for x in nodes if isinstance(x, ast.AugAssign)}
    return [x for x in nodes if isinstance(x, ast.Name) and (isinstance(x.ctx, ast.Load) or x in updated)]


def _is_generator(function: ast.AST) -> bool:
    return any(isinstance(node, ast.Yield | ast.YieldFrom) for node in within(function))


def _can_wait(node: ast.AST) -> bool:
    """Whether it means the same inside a lambda."""
    return not any(isinstance(x, ast.NamedExpr) or getattr(x, "id", "") == "super" for x in ast.walk(node))


def _as_list(node: ast.expr) -> ast.expr:
    return (
        ast.copy_location(ast.ListComp(node.elt, node.generators), node) if isinstance(node, ast.GeneratorExp) else node
    )


def _parsed(statement: str, at: ast.AST | None = None) -> Any:
    parsed = ast.parse(statement).body[0]
    for node in ast.walk(parsed) if at else ():
        ast.copy_location(node, at)  # type: ignore[arg-type]
    return parsed


def _name(name: str, at: ast.AST | None = None) -> ast.expr:
    node = ast.Name(name, ast.Load())
    return ast.copy_location(node, at) if at else node


def _thunk(body: ast.expr) -> ast.expr:
    return ast.copy_location(ast.Lambda(ast.arguments([], [], None, [], [], None, []), body), body)


def _ask(function: str, at: ast.AST, *arguments: ast.expr) -> ast.expr:
    callee = ast.Attribute(_name(RUNTIME), function, ast.Load())
    call = ast.copy_location(ast.Call(callee, list(arguments), []), at)
    # Python puts a method call on the last line of its attribute.
    callee.lineno = callee.end_lineno = call.lineno
    callee.col_offset = callee.end_col_offset = 0
    return call
