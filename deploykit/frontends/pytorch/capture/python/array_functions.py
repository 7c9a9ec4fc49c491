"""All that numpy and `statistics` can do with values that are only known at run time. The rest is refused.

Each function here has numpy's parameters, and takes a tensor in place of the first.
"""

import inspect
import math
import statistics
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deploykit.frontends.pytorch.capture.branching.branches import raise_unless
from deploykit.frontends.pytorch.capture.branching.lifting import lifted_through_lists
from deploykit.frontends.pytorch.capture.python.array_routines import ROUTINES
from deploykit.frontends.pytorch.capture.python.arrays import (
    Array,
    as_array,
    as_held,
    as_numpys,
    can_be_held,
    from_numpy,
    is_numpys,
    may_be_numpys,
    refuse_write,
    unwrapped,
    wrapped,
)
from deploykit.frontends.pytorch.capture.python.lists import held
from deploykit.frontends.pytorch.capture.python.mathematics import log, log2
from deploykit.frontends.pytorch.capture.python.numbers import is_measured, rounded, whole
from deploykit.frontends.pytorch.capture.python.objects import is_run_time
from deploykit.frontends.pytorch.capture.python.sequences import sum_in_order
from deploykit.frontends.pytorch.capture.tracing.constants import leaves, mapped
from deploykit.frontends.pytorch.capture.tracing.findings import Precaution
from deploykit.frontends.pytorch.capture.tracing.recording import NUMBERS, boxed, form, recording, refusal
from deploykit.frontends.pytorch.capture.values import widening
from deploykit.frontends.pytorch.capture.values.symbolic_lists import is_symbolic


def applied(function: Any, *args: Any, **kwargs: Any) -> Any:
    return lifted_through_lists(_applied, function, *(list(x) if isinstance(x, deque) else x for x in args), **kwargs)


def _applied(function: Any, *args: Any, **kwargs: Any) -> Any:
    given = leaves((args, kwargs))
    if not any(isinstance(x, Tensor) or is_run_time(x) for x in given):
        result = function(*args, **kwargs)
        is_held = recording().takes(Precaution.ARRAYS_AS_TENSORS) and can_be_held(result)
        return as_held(result, from_numpy) if is_held else result
    if function in _OF_SIZES and not kwargs and _are_sizes(args, in_a_list=function in (np.sum, np.prod)):
        result = _OF_SIZES[function](*mapped(lambda x: rounded(whole(x)), args))
        return as_numpys(result) if isinstance(result, torch.SymFloat) else result
    if function in ROUTINES and _fits(ROUTINES[function], args, kwargs):
        return ROUTINES[function](Array(_tensor(args[0])), *map(_stacked_if_run_time, args[1:]), **kwargs)
    if function in (np.ndarray.fill, np.ndarray.sort) and not isinstance(args[0], Array):
        refuse_write()
    if function in _MAKERS:
        return Array(_MAKERS[function](*unwrapped(args), **kwargs))
    if function in _UFUNCS and kwargs.keys() <= {"out"}:
        result = _ufunc(function, args)
        if kwargs:
            return _written(kwargs["out"], result)
    elif function in _FUNCTIONS and _fits(_FUNCTIONS[function], args, kwargs):
        first = args[0] if function in (np.concatenate, np.hstack, np.vstack) else _tensor(args[0])
        if function.__name__ in _NEED_A_VALUE:
            raise_unless(first.numel() > 0, ValueError("the array is empty"))
        result = _FUNCTIONS[function](first, *args[1:], **kwargs)
    else:
        return _of_constants(function, args, kwargs)
    hands_back = function in _UFUNCS or function in (np.argsort, np.argmax, np.argmin, np.clip, np.cumsum)
    if not isinstance(result, Tensor) or (hands_back and any(isinstance(x, Tensor) for x in args)):
        return result
    if function in (np.array, np.asarray):
        widening.note_result("tensor", given, result)
        return as_array(result)
    is_of_numbers = form(result) in map(form, (0.0, 0, False)) and not any(isinstance(x, Array | Tensor) for x in given)
    return as_numpys(result.item()) if is_of_numbers else wrapped(result)


def _are_sizes(args: Any, in_a_list: bool) -> bool:
    """Their formulas are worth keeping, which a tensor would hide."""
    numbers = args[0] if in_a_list and len(args) == 1 and isinstance(args[0], list | tuple) else args
    return all(isinstance(x, NUMBERS) and not is_measured(x) for x in numbers) and (numbers is not args) == in_a_list


def _in_its_type(to_whole: Callable[[Any], Any], number: Any) -> Any:
    return torch.sym_float(to_whole(number)) if isinstance(number, torch.SymFloat) else to_whole(number)


def _fits(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _of_constants(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    for x in unwrapped(leaves((args, kwargs))):
        if is_run_time(x) and not (isinstance(x, Tensor) and recording().constants.is_known(x)):
            raise refusal(
                f"calls numpy's `{function.__name__}` on run-time values, in a way that cannot be followed. "
                "Write it with torch's functions."
            )
    args, kwargs = mapped(lambda x: x.__array__() if isinstance(x, Array) else x, (args, kwargs))
    return recording().folded(function, *args, **kwargs)


def _written(out: Any, result: Tensor) -> Array:
    (target,) = out if isinstance(out, tuple) else (out,)
    if not isinstance(target, Array):
        refuse_write()
    target.tensor.copy_(result)
    return target


def _dtype(dtype: Any) -> torch.dtype:
    return getattr(torch, np.dtype(dtype).name)


def _tensor(value: Any) -> Tensor:
    """As `np.asarray` makes an array."""
    if isinstance(value, (Array, Tensor, *NUMBERS)):
        return boxed(unwrapped(value))
    if not isinstance(value, list | tuple) or not value:
        return from_numpy(np.asarray(value))
    return _columns(held(value)) if is_symbolic(value) else torch.stack([_tensor(x) for x in value])


def _stacked_if_run_time(value: Any) -> Any:
    return Array(_tensor(value)) if isinstance(value, Tensor | list) and is_run_time(value) else value


def _columns(stacks: Any) -> Tensor:
    """A run of tuples is held as a tuple of stacks."""
    return torch.stack([_columns(x) for x in stacks], 1) if isinstance(stacks, list | tuple) else unwrapped(stacks)


def _ufunc(ufunc: np.ufunc, args: Any) -> Tensor:
    """In the types that numpy would choose, where one of Python's numbers gives way to an array's type."""
    operands = [x if isinstance(x, NUMBERS) and not is_numpys(x) else _tensor(x) for x in args]
    weak = {torch.bool: np.dtype(bool), torch.int64: int, torch.float64: float}
    kinds: Any = [Array(x).dtype if isinstance(x, Tensor) else weak[form(x)[1]] for x in operands]
    dtypes = [_dtype(dtype) for dtype in ufunc.resolve_dtypes((*kinds, None))]
    if dtypes[-1] == torch.bool and dtypes[0] != torch.bool and not dtypes[0].is_floating_point:
        dtypes = [torch.int64] * len(dtypes)  # a number may be beyond the array's type, and still be compared
    is_narrow = dtypes[-1] in (torch.uint8, torch.int8, torch.int16, torch.int32)
    if is_narrow and any(map(may_be_numpys, operands)):
        raise refusal("mixes a narrow array with an integer that may be numpy's. Widen it with `astype`.")
    return getattr(torch, _UFUNCS[ufunc])(*map(boxed, operands, dtypes))


def _floats(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.double() * boxed(1.0)


def _reduction(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Of one that takes the last axis away."""

    def reduced(x: Tensor, axis: Any = None, *, keepdims: bool = False, **options: Any) -> Tensor:
        axes = range(x.dim()) if axis is None else sorted(int(n) % x.dim() for n in np.atleast_1d(axis))
        last = tuple(range(-len(axes), 0))
        result = reduce(x.movedim(tuple(axes), last).flatten(last[0]) if last else x[None], **options)
        for place in axes if keepdims else ():
            result = result.unsqueeze(place)
        return result

    own = [x for x in inspect.signature(reduced).parameters.values() if x.kind != x.VAR_KEYWORD]
    options = [x.replace(kind=x.KEYWORD_ONLY) for x in list(inspect.signature(reduce).parameters.values())[1:]]
    reduced.__signature__ = inspect.Signature([*own, *options])  # type: ignore[attr-defined]
    return reduced


def _mean(x: Tensor, ddof: int = 0) -> Tensor:
    return _floats(x).sum(-1) / boxed(x.shape[-1] - ddof, torch.int64)


def _exact_mean(x: Tensor) -> Tensor:
    """That of equal numbers is that number."""
    rough = _mean(x)
    return torch.where(rough.isfinite(), rough + _mean(x - rough), rough)


def _variance(x: Tensor, ddof: int = 0) -> Tensor:
    return _mean((_floats(x) - _mean(x).unsqueeze(-1)).square(), ddof)


def _deviation(x: Tensor, ddof: int = 0) -> Tensor:
    return _variance(x, ddof).sqrt()


def _median(x: Tensor) -> Tensor:
    ordered, count = _floats(x).sort()[0], x.shape[-1]
    return _unless_nan(x, (ordered[..., (count - 1) // 2] + ordered[..., count // 2]) / 2)


def _quantile(whole_share: int, x: Tensor, q: Any, axis: Any = None) -> Tensor:
    def between(x: Tensor) -> Tensor:
        ordered, last = _floats(x).sort()[0], x.shape[-1] - 1
        place = boxed(last, torch.float64) * (q / whole_share)
        below, above = (ordered[..., (place.long() + step).clamp(max=boxed(last))] for step in (0, 1))
        return _unless_nan(x, below + (above - below) * (place - place.long()).to(ordered.dtype))

    if not isinstance(q, NUMBERS):
        raise refusal("takes several of numpy's quantiles at once. Take one at a time.")
    return _reduction(between)(x, axis)


def _unless_nan(x: Tensor, result: Tensor) -> Tensor:
    return torch.where(x.isnan().any(-1), math.nan, result) if x.is_floating_point() else result


def _converted(x: Tensor, dtype: Any = None, *, copy: bool | None = True) -> Tensor:
    x = x if dtype is None else x.to(_dtype(dtype))
    return x.clone() if copy else x


def _clip(x: Tensor, min: Any = None, max: Any = None, *, a_min: Any = None, a_max: Any = None) -> Tensor:
    cut = x
    for ufunc, bound in ((np.maximum, min), (np.maximum, a_min), (np.minimum, max), (np.minimum, a_max)):
        cut = cut if bound is None else _ufunc(ufunc, (cut, bound))
    return x.clone() if cut is x else cut


def _where(condition: Tensor, x: Any, y: Any) -> Tensor:
    dtype = _ufunc(np.maximum, (x, y)).dtype
    return torch.where(condition.bool(), _tensor(x).to(dtype), _tensor(y).to(dtype))


def _average(x: Tensor, axis: Any = None, weights: Any = None) -> Tensor:
    if weights is None:
        return _METHODS["mean"](x, axis)
    if (shares := _floats(_tensor(weights))).dim() != x.dim():
        shares = shares.reshape(-1, *[1] * (x.dim() - 1 - axis % x.dim()))
    return _METHODS["sum"](x * shares, axis) / _METHODS["sum"](shares.expand_as(x), axis)


def _interpolated(x: Tensor, xp: Any, fp: Any) -> Tensor:
    knots, values, x = (each.double() * boxed(1.0) for each in (_tensor(xp), _tensor(fp), x))
    left = ((x.unsqueeze(-1) >= knots).sum(-1) - 1).clamp(0, knots.shape[0] - 2).flatten()
    x0, x1, y0, y1 = (each[left + step].reshape(x.shape) for each in (knots, values) for step in (0, 1))
    return torch.where(x >= x1, y1, torch.where(x <= x0, y0, y0 + (y1 - y0) / (x1 - x0) * (x - x0)))


def _concatenate(arrays: Any, axis: int = 0) -> Tensor:
    if is_symbolic(arrays):
        return torch.cat(_tensor(arrays).unbind(), axis)
    return torch.cat([_tensor(x) for x in arrays], axis)


def _stacked_along(axis: int, rank: int, arrays: Any) -> Tensor:
    """Each is given at least that rank."""
    if is_symbolic(arrays):
        stack = _tensor(arrays)
        stack = stack[:, *[None] * (rank + 1 - stack.dim())]
        return torch.cat(stack.unbind(), axis if stack.dim() > 2 else 0)
    parts = [x[(None,) * (rank - x.dim())] for x in map(_tensor, arrays)]
    return torch.cat(parts, axis if parts[0].dim() > 1 else 0)


def _filled_like(x: Tensor, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Tensor:
    filled = torch.zeros(x.shape if shape is None else shape, dtype=x.dtype if dtype is None else _dtype(dtype))
    return filled + _tensor(fill_value).to(filled.dtype)


def _like(value: int, x: Tensor, dtype: Any = None, *, shape: Any = None) -> Tensor:
    return _filled_like(x, value, dtype, shape=shape)


def _along(function: Callable[..., Tensor], x: Tensor, axis: int | None, *args: Any) -> Tensor:
    """No axis means all the values in a row."""
    return function(x.flatten(), *args, 0) if axis is None else function(x, *args, axis)


def _transposed(x: Tensor, *order: Any, axes: Any = None) -> Tensor:
    return x.permute(*order or [axes or list(reversed(range(x.dim())))])


def _dot(a: Tensor, b: Any) -> Tensor:
    if not {a.dim(), (other := _tensor(b)).dim()} <= {1, 2}:
        raise refusal("takes numpy's `dot` of other than vectors and matrices. Use `@` or `*`.")
    return _ufunc(np.matmul, (a, other))


def _arange(*bounds: Any, dtype: Any = None) -> Tensor:
    if any(form(x)[1].is_floating_point for x in bounds):
        raise refusal("gives np.arange a float beside a run-time number. Count in integers, and scale the result.")
    return _converted(torch.arange(*bounds), dtype)


def _statistic(original: Any, reduce: Callable[[Tensor], Tensor], fewest: int = 1) -> Callable[..., Any]:
    def call(data: Any, *args: Any, **kwargs: Any) -> Any:
        items = data if isinstance(data, Array | Tensor) else list(data)
        if not is_run_time(items):
            return original(items, *args, **kwargs)
        if args or kwargs:
            raise refusal(f"gives `{original.__name__}` more than a list. Write it with torch's functions.")
        values = _tensor(items).flatten()
        raise_unless(values.shape[0] >= fewest, statistics.StatisticsError("too few data points"))
        return reduce(values).item()

    return call


_NEED_A_VALUE = ("amax", "amin", "argmax", "argmin", "max", "min", "ptp")
_ALIKE = (
    "add subtract multiply divide floor_divide remainder fmod negative abs sign sqrt square exp expm1 log log2 log10 "
    "log1p sin cos tan sinh cosh tanh floor ceil trunc maximum minimum copysign isnan isinf isfinite matmul greater "
    "greater_equal less less_equal not_equal logical_and logical_or logical_xor logical_not bitwise_and bitwise_or "
    "bitwise_xor bitwise_not exp2 hypot pow asin acos atan atan2"
)
_UFUNCS = {**{getattr(np, name): name for name in _ALIKE.split()}, np.equal: "eq", np.rint: "round", np.fabs: "abs"}
_OF_SIZES: dict[Any, Callable[..., Any]] = {
    np.abs: abs,
    np.ceil: partial(_in_its_type, math.ceil),
    np.clip: lambda x, least, most: torch.sym_min(torch.sym_max(x, least), most),
    np.floor: partial(_in_its_type, math.floor),
    np.log: log,
    np.log2: log2,
    np.maximum: torch.sym_max,
    np.minimum: torch.sym_min,
    np.prod: math.prod,
    np.sqrt: torch.sym_sqrt,
    np.sum: sum,
}
_MAKERS: dict[Any, Callable[..., Tensor]] = {
    np.arange: _arange,
    np.eye: lambda n, *, dtype=float: (torch.arange(n).unsqueeze(1) == torch.arange(n)).to(_dtype(dtype)),
    np.empty: lambda shape, dtype=float: torch.zeros(shape, dtype=_dtype(dtype)),
    np.full: lambda shape, fill_value, dtype=None: _filled_like(_tensor(fill_value), fill_value, dtype, shape=shape),
    np.ones: lambda shape, dtype=float: torch.ones(shape, dtype=_dtype(dtype)),
    np.zeros: lambda shape, dtype=float: torch.zeros(shape, dtype=_dtype(dtype)),
}
# Each is a function of numpy's, and a method of its arrays.
_METHODS: dict[str, Callable[..., Any]] = {
    "all": _reduction(lambda x: x.bool().all(-1)),
    "any": _reduction(lambda x: x.bool().any(-1)),
    "argmax": _reduction(lambda x: (x.long() if x.dtype == torch.bool else x).argmax(-1)),
    "argmin": _reduction(lambda x: (x.long() if x.dtype == torch.bool else x).argmin(-1)),
    "argsort": lambda x, axis=-1, kind=None: _along(lambda x, dim: x.argsort(dim=dim, stable=True), x, axis),
    "astype": _converted,
    "clip": _clip,
    "copy": lambda x: x.clone(),
    "cumsum": lambda x, axis=None: _along(torch.cumsum, x, axis),
    "dot": _dot,
    "max": _reduction(lambda x: x.amax(-1)),
    "mean": _reduction(lambda x: _mean(x)),
    "min": _reduction(lambda x: x.amin(-1)),
    "prod": _reduction(lambda x: x.prod(-1)),
    "ravel": lambda x: x.contiguous().view(-1),
    "repeat": lambda x, repeats, axis=None: _along(torch.repeat_interleave, x, axis, unwrapped(repeats)),
    "round": lambda x, decimals=0: x.round(decimals=decimals) if x.is_floating_point() or decimals else x,
    "squeeze": lambda x, axis=None: x.squeeze() if axis is None else x.squeeze(axis),
    "std": _reduction(_deviation),
    "sum": _reduction(lambda x: x.sum(-1)),
    "transpose": _transposed,
    "var": _reduction(_variance),
}
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{getattr(owner, name): x for name, x in _METHODS.items() for owner in (np, np.ndarray) if hasattr(owner, name)},
    np.amax: _METHODS["max"],
    np.amin: _METHODS["min"],
    np.append: lambda x, values: _concatenate([x.flatten(), _tensor(values).flatten()]),
    np.array: _converted,
    np.asarray: lambda x, dtype=None: _converted(x, dtype, copy=False),
    np.atleast_1d: lambda x: x if x.dim() else x[None],
    np.average: _average,
    np.concatenate: _concatenate,
    np.count_nonzero: _reduction(lambda x: (x != 0).sum(-1)),
    np.diff: lambda x, n=1, axis=-1: x.diff(n, axis),
    np.expand_dims: lambda x, axis: x.unsqueeze(axis),
    np.interp: _interpolated,
    np.linalg.norm: lambda x, *, axis=None: _METHODS["sum"](_floats(x).square(), axis).sqrt(),
    np.median: _reduction(_median),
    np.ndarray.fill: lambda x, value: Array(x).__setitem__(..., value),
    np.ndarray.flatten: lambda x: x.flatten().clone(),
    np.ndarray.item: lambda x: x.item(),
    np.ndarray.reshape: lambda x, *shape: x.reshape(*shape),
    np.ndarray.sort: lambda x, axis=-1: Array(x).__setitem__(..., x.sort(axis)[0]),
    np.ndarray.tolist: lambda x: Tensor.tolist(x),
    np.percentile: partial(_quantile, 100),
    np.ptp: _reduction(lambda x: x.amax(-1) - x.amin(-1)),
    np.quantile: partial(_quantile, 1),
    np.reshape: lambda x, shape: x.reshape(shape),
    np.roll: lambda x, shift, axis=None: x.roll(shift, axis),
    np.sort: lambda x, axis=-1: _along(lambda x, dim: x.sort(dim)[0], x, axis),
    np.stack: lambda x, axis=0: x.movedim(0, axis).clone(),
    np.tril: lambda x, k=0: x.tril(k),
    np.triu: lambda x, k=0: x.triu(k),
    np.where: _where,
    np.flip: lambda x, axis=None: recording().may_alias(x.flip(list(range(x.dim())) if axis is None else axis), x),
    np.full_like: _filled_like,
    np.hstack: partial(_stacked_along, 1, 1),
    np.vstack: partial(_stacked_along, 0, 2),
    np.outer: lambda a, b: _ufunc(np.multiply, (a.reshape(-1, 1), _tensor(b).reshape(1, -1))),
    np.empty_like: partial(_like, 0),
    np.ones_like: partial(_like, 1),
    np.zeros_like: partial(_like, 0),
    **{getattr(np, kind): partial(_converted, dtype=kind) for kind in ("bool", "float32", "float64", "int32", "int64")},
}
FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{function: partial(applied, function) for function in (*_UFUNCS, *_MAKERS, *_FUNCTIONS, *ROUTINES)},
    np.poly1d.__call__: lambda polynomial, x: applied(np.polyval, polynomial.coeffs, x),
    statistics.fmean: _statistic(statistics.fmean, lambda x: sum_in_order(_floats(x), True) / boxed(x.shape[0])),
    statistics.mean: _statistic(statistics.mean, _exact_mean),
    statistics.median: _statistic(statistics.median, _median),
    statistics.pstdev: _statistic(statistics.pstdev, _deviation),
    statistics.pvariance: _statistic(statistics.pvariance, _variance),
    statistics.stdev: _statistic(statistics.stdev, partial(_deviation, ddof=1), fewest=2),
    statistics.variance: _statistic(statistics.variance, partial(_variance, ddof=1), fewest=2),
}
