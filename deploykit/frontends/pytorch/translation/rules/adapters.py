"""Let a rule take the types and ranks that it was not written for."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from deploykit.frontends.pytorch.internals import tree_leaves, tree_map, tree_map_only
from deploykit.frontends.pytorch.translation.scope import Operand, Scope, numpy_type

Rule = Callable[..., Any]
BOOL, FLOAT, INT = torch.bool, torch.float32, torch.int64
# ONNX Runtime lacks most operators for these.
_NARROW = (torch.uint8, torch.int8, torch.int16)
_PROMOTED = ("self", "other", "min", "max")  # the parameters that PyTorch wraps around to the result's type


def listed(made: Any) -> list[Any]:
    return list(made) if isinstance(made, list | tuple) else [made]


def typed(g: Scope, value: Any, has: torch.dtype, wanted: torch.dtype | None = None) -> Any:
    """A value of one type, in that of the result or in another."""
    return g.cast(Operand(g.value(value), (), has), wanted)


def converted(g: Scope, x: Operand, dtype: torch.dtype) -> Operand:
    return x if x.dtype == dtype else Operand(g.cast(x, dtype), x.shape, dtype)


def comparable(g: Scope, x: Operand) -> Operand:
    return converted(g, x, torch.int32) if x.dtype in (BOOL, *_NARROW) else x


def widened(rule: Rule, of_bools: Rule | None = None, promotes: bool = False) -> Rule:
    """The rule computes in int32 where the result is a narrower integer, or is bool and there is no rule `of_bools`.

    If it `promotes`, its operands are brought to the result's type first.
    """

    def widening(g: Scope, first: Any, **rest: Any) -> Any:
        dtype = g.dtype
        if dtype == BOOL and of_bools:
            return of_bools(g, first, **rest)
        operands = [x for x in tree_leaves((first, rest)) if isinstance(x, Operand)]
        if dtype != BOOL and not any(each in _NARROW for each in (dtype, *(x.dtype for x in operands))):
            return rule(g, first, **rest)
        is_narrow = dtype in (BOOL, *_NARROW)

        def wide(x: Any) -> Any:
            return converted(g, x, torch.int32) if isinstance(x, Operand) and x.dtype in _NARROW else x

        def promoted(x: Any) -> Any:
            if isinstance(x, int):
                return int(np.array(x).astype(numpy_type(dtype)))
            return converted(g, x, dtype) if isinstance(x, Operand) else x

        if promotes and is_narrow:
            first, rest = promoted(first), {name: promoted(x) if name in _PROMOTED else x for name, x in rest.items()}
        wrap = [is_narrow and x.dtype == dtype for x in g.results]
        inner, example = copy.copy(g), torch.empty(0, dtype=torch.int32)
        inner.results = [replace(x, example=example) if wraps else x for x, wraps in zip(g.results, wrap, strict=True)]
        made = rule(inner, tree_map(wide, first), **tree_map(wide, rest))
        if made is NotImplemented:
            return made
        return [typed(g, x, torch.int32) if wraps else x for x, wraps in zip(listed(made), wrap, strict=False)]

    return widening


def along_axis(rule: Rule) -> Rule:
    """PyTorch takes a scalar for a vector of one element, where it wants an axis."""

    def with_axis(g: Scope, x: Operand, **rest: Any) -> Any:
        if x.rank:
            return rule(g, x, **rest)

        def vector(each: Operand) -> Operand:
            return each if each.rank else Operand(g.Reshape(each, [1]), (1,), each.dtype)

        inner = copy.copy(g)
        inner.results = [replace(result, shape=result.shape or (1,)) for result in g.results]
        made = rule(inner, vector(x), **tree_map_only(Operand, vector, rest))
        if made is NotImplemented:
            return made
        return [g.reshaped(each, result.shape) for each, result in zip(listed(made), g.results, strict=False)]

    return with_axis


def unless_empty(rule: Rule) -> Rule:
    """A result with no elements needs no work, and ONNX Runtime fails on some of that."""

    def checked(g: Scope, first: Any, **rest: Any) -> Any:
        is_empty = all(0 in x.shape and all(isinstance(size, int) for size in x.shape) for x in g.results)
        return [g.filled(x.shape, 0, x.dtype) for x in g.results] if is_empty else rule(g, first, **rest)

    return checked
