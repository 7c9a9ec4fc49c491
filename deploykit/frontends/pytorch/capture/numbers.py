"""Python's and numpy's functions of numbers, for those that are only known at run time."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deploykit.frontends.pytorch.capture.branches import truth
from deploykit.frontends.pytorch.capture.constants import is_traced, leaves
from deploykit.frontends.pytorch.capture.recording import as_tensor, recording
from deploykit.frontends.pytorch.capture.runs import Run
from deploykit.frontends.pytorch.capture.sizes import SYMBOLIC


def _of_number(original: Any, symbolic: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        numbers = [x.item() if isinstance(x, Tensor) else x for x in args]
        if not any(isinstance(x, SYMBOLIC) for x in numbers):
            return original(*numbers, **kwargs)
        result = symbolic(*(torch.sym_ite(x, 1, 0) if isinstance(x, torch.SymBool) else x for x in numbers))
        if isinstance(result, torch.SymInt):
            recording().sizes.dim(result)
        return result

    return call


def _log2(x: Any) -> Any:
    return torch.sym_float(x).__sym_log2__() if isinstance(x, SYMBOLIC) else math.log2(x)


def _through_a_tensor(function: Callable[[Tensor], Tensor]) -> Callable[[Any], Any]:
    return lambda x: function(as_tensor(x).float()).item()


def _of_array(original: Any, of_tensors: Callable[..., Any], of_numbers: Any = None) -> Callable[..., Any]:
    """While it is captured, what `.numpy()` gives is still a tensor."""

    def call(*args: Any, **kwargs: Any) -> Any:
        found = leaves(args)
        if not any(isinstance(x, (Run, *SYMBOLIC)) or is_traced(x) for x in found):
            return original(*args, **kwargs)
        if of_numbers and not any(isinstance(x, Run | Tensor) for x in found):
            return of_numbers(*args)
        return of_tensors(torch.as_tensor(args[0]), *args[1:], **kwargs)

    return call


def _array(x: Tensor, dtype: Any = None) -> Tensor:
    return x.clone() if dtype is None else x.to(getattr(torch, np.dtype(dtype).name))


_NUMBERS: dict[Any, Callable[..., Any]] = {
    int: torch.sym_int,
    float: torch.sym_float,
    round: round,
    divmod: lambda a, b: (a // b, a % b),
    math.ceil: math.ceil,
    math.floor: math.floor,
    math.trunc: torch.sym_int,
    math.sqrt: torch.sym_sqrt,
    math.pow: lambda a, b: torch.sym_float(a) ** b,
    math.log: lambda x, base=math.e: _log2(x) / _log2(base),
    math.log2: _log2,
    math.log10: lambda x: _log2(x) / _log2(10),
    **{getattr(math, name): _through_a_tensor(getattr(torch, name)) for name in ("exp", "sin", "cos", "tanh")},
}
FUNCTIONS: dict[Any, Callable[..., Any]] = {function: _of_number(function, x) for function, x in _NUMBERS.items()}
_ARRAYS: dict[Any, tuple[Any, ...]] = {
    np.array: (_array,),
    np.asarray: (_array,),
    np.argsort: (lambda x, axis=-1, kind=None: x.argsort(dim=axis, stable=True),),
    np.sort: (lambda x, axis=-1: x.sort(axis)[0],),
    np.argmax: (torch.argmax,),
    np.max: (lambda x, axis=(): x.amax(axis),),
    np.min: (lambda x, axis=(): x.amin(axis),),
    np.sum: (torch.sum, sum),
    np.prod: (torch.prod, math.prod),
    np.ceil: (torch.ceil, FUNCTIONS[math.ceil]),
    np.floor: (torch.floor, FUNCTIONS[math.floor]),
    np.sqrt: (torch.sqrt, torch.sym_sqrt),
    np.log: (torch.log, FUNCTIONS[math.log]),
    np.log2: (torch.log2, _log2),
    np.arange: (None, torch.arange),
    np.zeros: (None, torch.zeros),
    np.ones: (None, torch.ones),
}
FUNCTIONS |= {function: _of_array(function, *forms) for function, forms in _ARRAYS.items()}
FUNCTIONS[bool] = lambda value=False: truth(value)
