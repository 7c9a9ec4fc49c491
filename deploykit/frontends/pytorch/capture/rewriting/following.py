"""Give a function of the user's its rewritten code. Its file and its module stay as they are."""

import ast
import copy
import importlib
import itertools
import linecache
from collections.abc import Callable
from functools import lru_cache
from types import CellType, CodeType, FunctionType
from typing import Any

from deploykit.frontends.pytorch.capture.rewriting.rewriter import Rewriter, take_declarations
from deploykit.frontends.pytorch.capture.rewriting.syntax import RUNTIME, parsed

_PLACEHOLDER = f"<{RUNTIME}>"
_rewritten: dict[int, CodeType] = {}  # by id, with the code of inner functions


def is_rewritten(code: CodeType) -> bool:
    return id(code) in _rewritten


def followed(function: Any, is_stepped: bool = False) -> FunctionType:
    """The function, with its loops, branches and calls in the hands of the capture. Itself if it has no source.

    A generator that `is_stepped` is for `loops` alone to run.
    """
    if (code := rewritten_code(function.__code__, function.__globals__, is_stepped)) is None:
        return function
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    closure = tuple(cells[name] if name in cells else CellType() for name in code.co_freevars)
    result = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    return result


def always_followed(function: Callable[..., Any]) -> Callable[..., Any]:
    """One of deploykit's functions, whose own loops and calls are captured as the user's are."""

    def run(*args: Any, **kwargs: Any) -> Any:
        return followed(function)(*args, **kwargs)

    return run


def is_always_followed(function: FunctionType) -> bool:
    """Or was defined inside a function that is followed."""
    return function.__code__ is call.__code__ or is_rewritten(function.__code__)


@always_followed
def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """As the user's code would."""
    return function(*args, **kwargs)


@always_followed
def looped_over(items: Any) -> list[Any]:
    """As a comprehension of the user's would collect them."""
    return [item for item in items]  # noqa: C416


def rewritten_code(
    code: CodeType, namespace: dict[str, Any] | None = None, is_stepped: bool = False
) -> CodeType | None:
    if is_rewritten(code) and not is_stepped:
        return code
    source = "".join(linecache.getlines(code.co_filename, namespace))
    return _rewritten_code(code, code.co_filename, source, is_stepped)


@lru_cache(1024)
def _rewritten_code(code: CodeType, file: str, source: str, is_stepped: bool) -> CodeType | None:
    found = [x for x in _definitions(source).get((code.co_firstlineno, code.co_name), []) if _holds(x, code)]
    if not found:
        return None
    definition = copy.deepcopy(found[-1])
    if isinstance(definition, ast.Lambda):
        function = parsed("def _lambda(): return", definition)
        function.args, function.body[0].value = definition.args, definition.body
        definition = function
    definition.decorator_list = []
    # The outer function declares the free variables. The class gives `super()` and private names their meaning.
    *outer, _ = code.co_qualname.split(".")
    classes = ["_", *(name for name, after in itertools.pairwise([*outer, ""]) if "<" not in name + after)]
    factory = parsed(f"def factory({', '.join(code.co_freevars)}):\n class {classes[-1]}: pass")
    definition = Rewriter(definition if is_stepped else None, classes[-1]).visit(definition)
    if code.co_name == "__getattribute__":
        _leave_special_names(definition, copy.deepcopy(found[-1]))
    factory.body[0].body = [_Placeholders().visit(definition)]
    # The function may name its own class, which is a global and not this one.
    if classes[-1] not in code.co_freevars:
        factory.body.insert(0, ast.Global([classes[-1]]))
    compiled = compile(ast.fix_missing_locations(ast.Module([factory], [])), file, "exec", dont_inherit=True)
    for name in ("factory", classes[-1], definition.name):
        compiled = [x for x in compiled.co_consts if isinstance(x, CodeType) and x.co_name == name][-1]
    return _bound(compiled, importlib.import_module("..runtime", __package__))


def _leave_special_names(rewritten: ast.FunctionDef, original: Any) -> None:
    """The capture itself asks each object for its `__class__`, and would do so again from inside the answer."""
    branch = parsed(f"if {RUNTIME}.looks_up_a_special_name(): return", rewritten)
    declarations = take_declarations(rewritten)
    take_declarations(original)
    branch.body[:0] = original.body
    rewritten.body[:0] = [*declarations, branch]


class _Placeholders(ast.NodeTransformer):
    """The runtime is a constant of the code, which so keeps its free variables and can take the old code's place."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.copy_location(ast.Constant(_PLACEHOLDER), node) if node.id == RUNTIME else node


def _bound(code: CodeType, runtime: Any) -> CodeType:
    def bound(constant: Any) -> Any:
        if isinstance(constant, CodeType):
            return _bound(constant, runtime)
        return runtime if isinstance(constant, str) and constant == _PLACEHOLDER else constant

    result = code.replace(co_consts=tuple(map(bound, code.co_consts)))
    _rewritten[id(result)] = result
    return result


def _holds(definition: Any, code: CodeType) -> bool:
    """Several lambdas may start on one line."""
    if not isinstance(definition, ast.Lambda):
        return True
    body = definition.body
    starts = [(line, column) for line, _, column, end in code.co_positions() if column or end]
    return all((body.lineno, body.col_offset) <= start <= (body.end_lineno, body.end_col_offset) for start in starts)


@lru_cache(64)
def _definitions(source: str) -> dict[tuple[int, str], list[Any]]:
    """By first line and name, as a code object has them. Outer ones come first."""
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
