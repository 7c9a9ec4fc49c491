"""Go through a region's steps, and know what each tensor holds at each of them."""

from collections import ChainMap
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any, Self

import numpy as np
import onnx_ir as ir
import torch

from deploykit.frontends.pytorch.capture.tracing.findings import Refused
from deploykit.frontends.pytorch.capture.tracing.recording import form
from deploykit.frontends.pytorch.events import (
    Bind,
    Branch,
    Constant,
    Handle,
    Loop,
    Number,
    Receive,
    Region,
    Send,
    Window,
)
from deploykit.frontends.pytorch.internals import schema_of, tree_leaves, tree_map, tree_map_only
from deploykit.frontends.pytorch.translation import control, views
from deploykit.frontends.pytorch.translation.numbers import evaluated
from deploykit.frontends.pytorch.translation.program import Program, Step, Value, positional
from deploykit.frontends.pytorch.translation.rules import RULES, rule_name
from deploykit.frontends.pytorch.translation.scope import (
    Operand,
    Scope,
    Untranslatable,
    as_array,
    numpy_type,
    onnx_type,
)
from deploykit.frontends.pytorch.variables import SYMBOLIC
from deploykit.symbolic.dims import UNBOUNDED, Symbol

_ZEROS = ("zeros", "new_zeros", "zeros_like")


class Walk:
    def __init__(self, program: Program, scope: Scope) -> None:
        self.program, self.scope = program, scope
        self.values: ChainMap[Value, Operand] = ChainMap()
        self.handles: ChainMap[Handle, ir.Value] = ChainMap()
        # The loops around it, each with whether a branch lies in between.
        self.loops: list[tuple[control.Body, bool]] = []

    def inner(self, scope: Scope) -> Self:
        inner = type(self)(self.program, scope)
        inner.values, inner.handles = self.values.new_child(), self.handles.new_child()
        inner.loops = [(body, is_guarded or not scope.repeats) for body, is_guarded in self.loops]
        return inner

    def run(self, region: Region) -> None:
        for step in filter(self.program.is_live, self.program.regions[region]):
            try:
                self._step(step)
            except Untranslatable as cause:
                raise _no_form(step, cause) from cause

    def read(self, value: Value) -> Operand:
        """A view is made anew from its base, which may have been written to."""
        value = value.plain
        if value.step and value.step.results[0] in self.values and value not in self.values:
            raise _no_form(value.step, f"a second result of PyTorch's {rule_name(value.step.action)}")
        if value.base and value.step and (value not in self.values or value.root.is_written):
            return self._applied(value.step)[value.step.results.index(value)]
        if value not in self.values and value in self.program.constants:
            self.values.maps[-1][value] = self._constant(value, self.program.constants[value])
        if value not in self.values:
            raise Refused(
                f"{value.step.place.line if value.step else 'it'} makes a tensor that leaves its loop or branch in a "
                "way that cannot be followed, as in a closure. Keep it in a variable or in an attribute of the module."
            )
        return self.values[value]

    def write(self, value: Value, new: ir.Value) -> None:
        value = value.plain
        if value.base and value.step:
            self.write(value.base, views.written_through(self, value, new))
        else:
            self.values[value] = self.operand(value, new)

    def operand(self, like: Value, value: ir.Value, **known: Any) -> Operand:
        self.scope.shapes.setdefault(value, like.shape)
        return Operand(value, like.shape, like.dtype, **known)

    def _step(self, step: Step) -> None:
        self.scope.prefix = step.place.module and f"{step.place.module}/"
        match step.action:
            case Constant():
                pass
            case Send(handle):
                self.handles[handle] = self.read(step.operands[0]).value
            case Receive(handle):
                if handle in self.handles:  # a loop's index comes from its loop
                    self.write(step.results[0], self.handles[handle])
            case Number(formula):
                self.write(step.results[0], evaluated(self.scope, formula, numpy_type(step.results[0].dtype)))
            case Bind(number):
                source = getattr(step.operands[0].step, "action", None)
                if not isinstance(source, Receive) or step.operands[0] in self.values:
                    self._bind(number, self.read(step.operands[0]))
            case Branch():
                control.branch(self, step.action)
            case Loop():
                control.loop(self, step.action)
            case _ if step.target:
                (result,) = self._applied(step)
                if step.target.plain.base:
                    self.write(step.target, result.value)
                else:
                    self.values[step.target.plain] = result
            case _ if all(x.base and (x.root.is_written or not x.step) for x in step.results):
                pass
            case _:
                self.values.update(zip(step.results, self._applied(step), strict=False))

    def _applied(self, step: Step, base: Operand | None = None) -> list[Operand]:
        """Its results. A view may be given another `base`."""
        g, results = self.scope, [step.target] if step.target else step.results
        overwritten = step.target if rule_name(step.action) in ("copy", "fill", "zero") else None
        arguments: dict[str, Any] = {
            name: None if x is overwritten and name == "self" else tree_map(partial(self._argument, step, results), x)
            for name, x in step.arguments.items()
        }
        if base:
            first = next(x for x in tree_leaves(arguments) if isinstance(x, Operand))
            arguments = tree_map_only(Operand, lambda x: base if x is first else x, arguments)
            results = [replace(x, example=torch.empty(0, dtype=base.dtype)) for x in results]
        g.prefix, g.results = step.place.module and f"{step.place.module}/", results
        fold = _folding(step, arguments)
        made: Any
        if isinstance(step.action, Window):
            made = views.window(self, step.action, arguments["operands"][0])
        elif (made := self._by_rule(step, arguments)) is NotImplemented and fold:
            made = [g.constant(as_array(x, like.dtype)) for x, like in zip(fold(), results, strict=True)]
        elif made is NotImplemented:
            made = self._by_decomposition(step)
        operands, is_zero = [], rule_name(step.action) in _ZEROS
        for index, x in enumerate(made if isinstance(made, list | tuple) else [made]):
            result = results[index]
            operands.append(self.operand(result, g.value(x), fold=fold and partial(_nth, fold, index), is_zero=is_zero))
            for axis, size in enumerate(result.shape):
                if isinstance(size, Symbol) and size not in g.vectors and size not in g.scalars and self._is_made(size):
                    g.vectors[size] = g.Shape(x, start=axis, end=axis + 1)
        return operands

    def replayed(self, view: Value, base: Operand) -> Operand:
        assert view.step
        return self._applied(view.step, base)[view.step.results.index(view)]

    def _by_rule(self, step: Step, arguments: dict[str, Any]) -> Any:
        if (rule := RULES.get(rule_name(step.action))) is None:
            return NotImplemented
        if "operands" in arguments:
            return rule(self.scope, step.action, *arguments["operands"], in_loop=bool(self.loops))
        (_, first), *rest = arguments.items()
        try:
            return rule(self.scope, first, **dict(rest))
        except TypeError:  # it makes an attribute of a number that is only known at run time
            if not any(isinstance(x, SYMBOLIC) for x in step.arguments.values()):
                raise
            return NotImplemented

    def _by_decomposition(self, step: Step) -> list[Operand]:
        if not (found := self.program.decomposed(step)):
            name = rule_name(step.action)
            raise Untranslatable(f"the custom operator {name}" if "::" in name else f"PyTorch's {name}")
        steps, results = found
        try:
            for inner in steps:
                self._step(inner)
        except Untranslatable as cause:
            raise Untranslatable(f"PyTorch's {rule_name(step.action)}") from cause
        return list(map(self.read, results))

    def _argument(self, step: Step, results: list[Value], x: Any) -> Any:
        if isinstance(x, torch.SymInt):
            return self.program.sizes.dim(x)
        if isinstance(x, SYMBOLIC):
            # A float of Python's meets a tensor in the tensor's precision.
            dtype = results[0].dtype
            is_cut = dtype != torch.bool and not dtype.is_floating_point  # to an integer
            is_wide = is_cut or any(each.dtype == torch.float64 for each in (*step.operands, *results))
            dtype = form(x)[1] if is_wide or isinstance(x, torch.SymBool) else torch.float32
            return Operand(evaluated(self.scope, x.node.expr, numpy_type(dtype)), (), dtype)
        return self.read(x) if isinstance(x, Value) else x

    def _constant(self, value: Value, constant: Constant) -> Operand:
        array = as_array(constant.tensor, value.dtype)
        return self.operand(value, self.scope.constant(array, constant.name), fold=constant.tensor.detach)

    def _bind(self, number: Any, x: Operand) -> None:
        g, formula = self.scope, number.node.expr
        dtype = form(number)[1]
        scalar = g.cast(Operand(g.reshaped(x, []), (), x.dtype), dtype)
        scalar.dtype = onnx_type(dtype)
        if isinstance(number, torch.SymInt):
            symbol: Any = self.program.sizes.dim(number)
            if symbol.low >= 0 and symbol.high < UNBOUNDED >> 8:  # so that the compiler can plan its memory
                scalar = g.Clip(scalar, symbol.low, symbol.high)
            g.scalars.setdefault(symbol, scalar)
            return
        g.scalars[formula] = scalar
        for symbol in formula.free_symbols if isinstance(number, torch.SymBool) else ():
            g.scalars[self.program.sizes.of_expression(symbol)] = g.Cast(scalar, to=ir.DataType.INT64)

    def _is_made(self, size: Symbol) -> bool:
        """Whether it is a size that an operator such as `nonzero` has just made."""
        return self.program.sizes.expressions[size].is_Symbol


def _no_form(step: Step, what: object) -> Refused:
    advice = "Write it with other operators, or leave it to the app."
    return Refused(f"{step.place.line or 'it'} uses {what}, which has no ONNX form. {advice}")


def _nth(compute: Callable[[], list[torch.Tensor]], index: int) -> torch.Tensor:
    return compute()[index]


def _folding(step: Step, arguments: dict[str, Any]) -> Callable[[], list[torch.Tensor]] | None:
    """What computes the step's results, if they depend on no input."""
    action = step.action
    operands: list[Any] = [x for x in tree_leaves(arguments) if isinstance(x, Operand)]
    is_fixed = not any(isinstance(x, SYMBOLIC) for x in tree_leaves(step.arguments))
    if not is_fixed or step.target or not all(x.fold for x in operands):
        return None
    if isinstance(action, Window):
        if not isinstance(action.start, int) or not isinstance(action.length, int | None):
            return None
        positions = action.start if action.length is None else action.start + action.step * np.arange(action.length)
        return cache(lambda: [operands[0].fold()[*[slice(None)] * action.axis, positions]])
    if not schema_of(action) or (torch.Tag.nondeterministic_seeded in action.tags and arguments.get("train", True)):
        return None

    def fold() -> list[torch.Tensor]:
        args, kwargs = positional(action, tree_map_only(Operand, lambda x: x.fold(), arguments))
        return tree_leaves(action(*args, **kwargs))

    return cache(fold)
