"""PyTorch's functions of complex tensors, written with those of their real and imaginary parts."""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from deploykit.frontends.pytorch.capture.branching.lifting import lifted_through_lists
from deploykit.frontends.pytorch.capture.tracing.constants import leaves
from deploykit.frontends.pytorch.capture.tracing.findings import Precaution
from deploykit.frontends.pytorch.capture.tracing.recording import recording, refusal
from deploykit.frontends.pytorch.capture.values.choices import Choice, refuse_undefined
from deploykit.frontends.pytorch.capture.values.symbolic_lists import SymbolicList
from deploykit.frontends.pytorch.internals import tree_map
from deploykit.frontends.pytorch.spectra import Spectrum
from deploykit.frontends.pytorch.variables import Snapshot

# What is done to a complex tensor by doing it to both parts.
_PARTWISE = (
    "__getitem__ neg negative sum mean cumsum clone contiguous detach cpu cuda flip fliplr flipud roll rot90 tril "
    "triu flatten ravel unflatten reshape view squeeze unsqueeze expand broadcast_to repeat tile repeat_interleave "
    "unfold permute transpose swapaxes swapdims t movedim moveaxis narrow select index_select gather take "
    "take_along_dim masked_select split split_with_sizes chunk unbind tensor_split diag diagonal diag_embed trace "
    "zeros_like empty_like new_zeros new_empty zero_ "
)
# Likewise, where these parameters hold values too, which may be real. Each goes by its place and its name.
_VALUES: dict[str, dict[int, str]] = {
    **{name: {0: "tensors"} for name in ("cat", "concat", "concatenate", "stack", "hstack", "vstack")},
    **{name: {1: "fill_value"} for name in ("full", "full_like")},
    **{name: {3: "source"} for name in ("index_add", "index_copy")},
    "__setitem__": {2: "value"},
    "copy_": {1: "src"},
    "fill": {1: "value"},
    "index_fill": {3: "value"},
    "index_put": {2: "values"},
    "masked_fill": {2: "value"},
    "masked_scatter": {2: "source"},
    "new_full": {2: "fill_value"},
    "pad": {3: "value"},
    "scatter_add": {3: "src"},
    "where": {1: "input", 2: "other"},
}
# These give real values, whatever their type.
_REAL_VALUED = {"zeros", "ones", "empty", "eye", "ones_like", "new_ones"}
_RESHAPING_IN_PLACE = {"squeeze_", "unsqueeze_", "transpose_", "t_", "swapaxes_", "swapdims_"}
_SYNONYMS = {"truediv": "div", "true_divide": "div", "divide": "div", "multiply": "mul", "subtract": "sub"}
_SYNONYMS |= {"absolute": "abs", "linalg_matmul": "matmul"}
_REFLECTED = {f"r{name}": name for name in ("add", "sub", "mul", "matmul", "div", "truediv", "pow")}


def is_complex(value: Any) -> bool:
    """A tensor, a number or a type."""
    if isinstance(value, Tensor | torch.dtype):
        return (value.dtype if isinstance(value, Tensor) else value).is_complex
    return isinstance(value, Spectrum | complex | np.complexfloating)


def applied(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """PyTorch's function of that name. Its arguments may be real, or Python's complex numbers, too."""
    if any(isinstance(x, Choice) for x in leaves((args, kwargs))):
        return lifted_through_lists(lambda *args, **kwargs: applied(name, args, kwargs), *args, **kwargs)
    refuse_undefined((args, kwargs))
    args, kwargs = tree_map(_paired, (tuple(args), kwargs), is_leaf=lambda x: isinstance(x, Spectrum | torch.Size))
    if not args and "input" in kwargs:
        args = (kwargs.pop("input"),)
    if (out := kwargs.pop("out", None)) is not None:
        return out.copy_(applied(name, args, kwargs))
    if name.startswith("__") and name not in ("__getitem__", "__setitem__"):
        name = name.strip("_")
        if name in _REFLECTED:
            name, args = _REFLECTED[name], args[::-1]
        elif name.startswith("i"):
            name = f"{name[1:]}_"
    name = _SYNONYMS.get(name, name)
    if name in _FUNCTIONS:
        return _FUNCTIONS[name](*args, **kwargs)
    if name in _PARTWISE.split() or name in _VALUES:
        return _partwise(name, args, kwargs)
    if name in _REAL_VALUED:
        made = _original(name)(*map(_real, args), **{key: _real(x) for key, x in kwargs.items()})
        return _as_complex(made) if is_complex(kwargs.get("dtype") or args[0]) else made
    if name.endswith("_") and name not in _RESHAPING_IN_PLACE:
        return args[0].copy_(applied(name[:-1], args, kwargs))
    raise refusal(f"uses `{name}` of a complex tensor, which has no ONNX form. Work on its .real and .imag.")


def _paired(x: Any) -> Any:
    """A complex tensor with values, such as a global."""
    if not isinstance(x, Tensor) or not x.is_complex():
        return complex(x) if isinstance(x, np.complexfloating) else x
    return recording().constants.call(parts_of, x)


def parts_of(x: Tensor) -> Spectrum:
    """Of a tensor that has values."""
    return Spectrum(x.real.detach().clone(), x.imag.detach().resolve_neg().clone())


@contextmanager
def held_as_pairs(roots: Sequence[tuple[str, Any]]) -> Iterator[None]:
    """Each complex tensor that can be reached from the roots, so that its parts can be states as real tensors are."""
    before = Snapshot(roots)
    found = [(path, x) for path, x in before.tensors() if x.is_complex()]
    pairs = {id(x): parts_of(x) for _, x in found}
    for path, _ in found:
        before.put(path, tree_map(lambda x: pairs.get(id(x), x), before[path]))
    try:
        yield
    finally:
        before.restore({path[0] for path, _ in found})


def _original(name: str) -> Callable[..., Any]:
    owners = (functional,) if name == "pad" else (torch, Tensor) if name in _VALUES else (Tensor, torch)
    return next(getattr(owner, name) for owner in owners if hasattr(owner, name))


def _parts(x: Any) -> tuple[Any, Any]:
    if isinstance(x, Spectrum | complex):
        return x.real, x.imag
    return x, None if x is None else torch.zeros_like(x) if isinstance(x, Tensor) else 0


def _real(x: Any) -> Any:
    return x.to_real() if isinstance(x, torch.dtype) else x.real if is_complex(x) else x


def _as_complex(x: Any) -> Spectrum:
    if isinstance(x, Spectrum):
        return x
    parts = (part if isinstance(part, Tensor) else torch.scalar_tensor(part) for part in _parts(x))
    return Spectrum(*(part.clone() if part.is_floating_point() else part.float() for part in parts))


def _partwise(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    dtypes = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.dtype)]
    if (name == "view" and dtypes) or is_complex(kwargs.get("alpha")):
        raise refusal(f"uses `{name}` of a complex tensor in a way that has no ONNX form. Work on its .real and .imag.")
    if dtypes and not is_complex(dtypes[0]):
        return _original(name)(*map(_real, args), **{key: _real(x) for key, x in kwargs.items()})
    values = _VALUES.get(name, {})
    is_first_a_value = name not in ("where", "full")

    def part(index: int) -> Any:
        def chosen(x: Any, is_value: bool) -> Any:
            if not is_value:
                return _real(x)
            return [_parts(item)[index] for item in x] if isinstance(x, list | tuple) else _parts(x)[index]

        given = [chosen(x, place in values or (place == 0 and is_first_a_value)) for place, x in enumerate(args)]
        return _original(name)(*given, **{key: chosen(x, key in values.values()) for key, x in kwargs.items()})

    made = _zipped(part(0), part(1))
    return args[0] if name in ("copy_", "zero_") else made


def _zipped(real: Any, imag: Any) -> Any:
    if isinstance(real, SymbolicList):
        return SymbolicList(real.length, lambda index: Spectrum(real.at(index), imag.at(index)))
    if isinstance(real, tuple | list):
        return tuple(map(_zipped, real, imag))
    return Spectrum(real, imag)


def _converted(x: Any, *args: Any, **kwargs: Any) -> Any:
    """`to` and its like. A real type drops the imaginary part."""
    given = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.dtype | Tensor | Spectrum)]
    dtype = next((getattr(each, "dtype", each) for each in given), x.dtype)
    if dtype == torch.bool:
        return x != 0
    if not dtype.is_complex:
        return x.real.to(dtype, copy=True)
    return Spectrum(*(part.to(dtype.to_real(), copy=kwargs.get("copy", False)) for part in _parts(_as_complex(x))))


def _tensor(data: Any, dtype: Any = None, **_: Any) -> Any:
    if isinstance(data, list | tuple) and data:
        made = torch.stack([_tensor(item) for item in data])
    else:
        made = _as_complex(data if is_complex(data) else torch.tensor(data)).clone()
    return made if dtype is None else made.to(dtype)


def _product(times: Callable[..., Tensor], *factors: Any) -> Any:
    """Of a function that is linear in each factor."""
    choices = [list(enumerate(_parts(x))) if is_complex(x) else [(0, x)] for x in factors]
    totals: dict[int, Tensor] = {}
    for chosen in itertools.product(*choices):
        sign, side = divmod(sum(is_imaginary for is_imaginary, _ in chosen) % 4, 2)
        term = times(*(part for _, part in chosen))
        totals[side] = term if side not in totals else totals[side] - term if sign else totals[side] + term
    return Spectrum(totals[0], totals[1]) if 1 in totals else totals[0]


def _bilinear(function: Callable[..., Tensor], input: Any, other: Any, *args: Any, **kwargs: Any) -> Any:
    return _product(lambda x, y: function(x, y, *args, **kwargs), input, other)


def _times(input: Any, other: Any) -> Any:
    """PyTorch gives a real factor an imaginary part, whose products change only the signs of zeros."""
    if minds_signed_zeros():
        input, other = (complex(x) if isinstance(x, int | float | complex) else _as_complex(x) for x in (input, other))
    return _product(operator.mul, input, other)


def _layer(function: Any, rank: int, input: Any, weight: Any, bias: Any = None, *args: Any, **kwargs: Any) -> Any:
    product = _bilinear(function, input, weight, None, *args, **kwargs)
    return product if bias is None else product + bias[..., *[None] * rank]


def _einsum(equation: str, *operands: Any) -> Any:
    factors = operands[0] if isinstance(operands[0], list | tuple) else operands
    return _product(partial(torch.einsum, equation), *factors)


def _sum(plus: Callable[[Any, Any], Tensor], input: Any, other: Any, alpha: Any = 1) -> Spectrum:
    return complex_of(*map(plus, _parts(input), _parts(other if alpha == 1 else other * alpha)))


def _quotient(input: Any, other: Any, rounding_mode: None = None) -> Spectrum:
    x = _as_complex(input)
    if not is_complex(other):
        return Spectrum(x.real / other, x.imag / other)
    size = abs(other)  # its square could overflow, or vanish
    return x * (_conjugate(_as_complex(other)) / size) / size


def _power(input: Any, exponent: Any) -> Spectrum:
    x = _as_complex(input)
    if isinstance(exponent, int | float) and exponent in range(1, 9):
        return reduce(operator.mul, [x] * int(exponent)).clone()
    y = _as_complex(exponent)
    size, angle = x.abs(), x.angle()
    if not is_complex(exponent):
        return polar(size**y.real, angle * y.real)
    turn = torch.where(size == 0, 0.0, size.log()) * y.imag
    return polar(size**y.real * (-angle * y.imag).exp(), angle * y.real + turn)


def _conjugate(x: Spectrum) -> Spectrum:
    return Spectrum(x.real.clone(), -x.imag)


def _as_view(made: Any, of: Spectrum) -> Any:
    """It is a copy here, and a view in PyTorch."""
    for copy in _parts(made) if is_complex(made) else [made]:
        recording().may_alias(copy, *_parts(of))
    return made


def _expm1(x: Spectrum) -> Spectrum:
    return Spectrum(x.real.expm1() * x.imag.cos() - 2 * (x.imag / 2).sin().square(), x.real.exp() * x.imag.sin())


def _tanh(x: Spectrum) -> Any:
    real, tangent = x.real.tanh(), x.imag.tan()
    return _quotient(Spectrum(real, tangent), Spectrum(torch.ones_like(real), real * tangent))


def _in_polar_form(of_sizes: Any, of_angles: Any, x: Any, *args: Any, dtype: Any = None, **kwargs: Any) -> Spectrum:
    z = _as_complex(x)
    return polar(of_sizes(z.abs(), *args, **kwargs), of_angles(z.angle(), *args, **kwargs))


def _variance(x: Spectrum, *args: Any, **kwargs: Any) -> Tensor:
    return torch.var(x.real, *args, **kwargs) + torch.var(x.imag, *args, **kwargs)


def _of_sizes(function: Callable[..., Tensor], x: Spectrum, *args: Any, **kwargs: Any) -> Tensor:
    return function(x.abs(), *args, **{key: _real(each) for key, each in kwargs.items()})


def _equal(input: Any, other: Any) -> Tensor:
    return reduce(operator.and_, map(operator.eq, _parts(input), _parts(other)))


def minds_signed_zeros() -> bool:
    return Precaution.SIGNED_ZEROS in recording().findings.precautions


def _phase(*args: Any, **kwargs: Any) -> Any:
    """Only a model that takes a phase pays for the signs of zeros."""
    recording().findings.take(Precaution.SIGNED_ZEROS)
    return NotImplemented


def complex_of(real: Tensor, imag: Tensor) -> Spectrum:
    sizes = recording().sizes
    parts = (real, imag) if sizes.shape(real) == sizes.shape(imag) else torch.broadcast_tensors(real, imag)
    return Spectrum(*(part.to(torch.result_type(real, imag), copy=True) for part in parts))


def polar(abs: Tensor, angle: Tensor) -> Spectrum:
    return Spectrum(abs * angle.cos(), abs * angle.sin())


def view_as_complex(input: Tensor) -> Spectrum:
    return Spectrum(input[..., 0], input[..., 1])


OF_REAL_TENSORS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["atan2", "arctan2"], _phase),
    "cdouble": lambda x, **_: _converted(x, torch.complex128),
    "cfloat": lambda x, **_: _converted(x, torch.complex64),
    "complex": complex_of,
    "polar": polar,
    "view_as_complex": view_as_complex,
}
_PRODUCTS = ("matmul", "mm", "bmm", "mv", "dot", "inner", "outer", "kron", "tensordot")
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: partial(_bilinear, getattr(torch, name)) for name in _PRODUCTS},
    **{
        f"{name}{rank}d": partial(_layer, getattr(functional, f"{name}{rank}d"), rank)
        for name in ("conv", "conv_transpose")
        for rank in (1, 2, 3)
    },
    "linear": partial(_layer, functional.linear, 0),
    "einsum": _einsum,
    "addmm": lambda x, mat1, mat2, beta=1, alpha=1: mat1 @ mat2 * alpha + (x * beta if beta else 0),
    "vdot": lambda x, other: x.conj().dot(other),
    "add": partial(_sum, operator.add),
    "sub": partial(_sum, operator.sub),
    "rsub": lambda x, other, alpha=1: _sum(operator.sub, other, x, alpha),
    "mul": _times,
    "div": _quotient,
    "addcmul": lambda x, tensor1, tensor2, value=1: x + value * tensor1 * tensor2,
    "lerp": lambda x, end, weight: x + weight * (end - x),
    "reciprocal": lambda x: 1 / x,
    "pow": _power,
    "square": lambda x: x * x,
    "sqrt": lambda x: _power(x, 0.5),
    "rsqrt": lambda x: _power(x, -0.5),
    "abs": lambda x: torch.hypot(x.real, x.imag),
    "angle": lambda x: torch.atan2(x.imag, x.real),
    "sgn": lambda x: x / torch.where(x == 0, 1.0, x.abs()),
    "exp": lambda x: polar(x.real.exp(), x.imag),
    "expm1": _expm1,
    "log": lambda x: Spectrum(x.abs().log(), x.angle()),
    "log10": lambda x: x.log() / math.log(10),
    "sin": lambda x: Spectrum(x.real.sin() * x.imag.cosh(), x.real.cos() * x.imag.sinh()),
    "cos": lambda x: Spectrum(x.real.cos() * x.imag.cosh(), -x.real.sin() * x.imag.sinh()),
    "tanh": _tanh,
    "sigmoid": lambda x: (_tanh(x / 2) + 1) / 2,
    "prod": partial(_in_polar_form, torch.prod, torch.sum),
    "cumprod": partial(_in_polar_form, torch.cumprod, torch.cumsum),
    "var": _variance,
    "std": lambda x, *args, **kwargs: _variance(x, *args, **kwargs).sqrt(),
    "norm": partial(_of_sizes, torch.norm),
    "linalg_vector_norm": partial(_of_sizes, torch.linalg.vector_norm),
    "eq": _equal,
    "ne": lambda x, other: ~_equal(x, other),
    "isnan": lambda x: x.real.isnan() | x.imag.isnan(),
    "isinf": lambda x: x.real.isinf() | x.imag.isinf(),
    "isfinite": lambda x: x.real.isfinite() & x.imag.isfinite(),
    "real": lambda x: x.real,
    "imag": lambda x: x.imag,
    "conj": lambda x: _as_view(_conjugate(x), x),
    "conj_physical": _conjugate,
    "view_as_real": lambda x: _as_view(torch.stack([x.real, x.imag], -1), x),
    "T": lambda x: Spectrum(x.real.T, x.imag.T),
    "mT": lambda x: x.transpose(-1, -2),
    "H": lambda x: x.T.conj(),
    **dict.fromkeys(["mH", "adjoint"], lambda x: x.mT.conj()),
    **dict.fromkeys(["resolve_conj", "resolve_neg", "pos", "positive", "data"], lambda x: x),
    **dict.fromkeys(["view_as", "reshape_as"], lambda x, other: x.reshape(other.shape)),
    "expand_as": lambda x, other: x.expand(other.shape),
    "requires_grad_": lambda x, *args, **kwargs: x,
    "broadcast_tensors": lambda *tensors: [x.expand(reduce(torch.add, map(_real, tensors)).shape) for x in tensors],
    "is_complex": lambda x: True,
    "is_floating_point": lambda x: False,
    **dict.fromkeys(["to", "type", "type_as"], _converted),
    **{name: partial(_converted, dtype=getattr(torch, name)) for name in ("cfloat", "cdouble", "float", "double")},
    **dict.fromkeys(["tensor", "scalar_tensor"], _tensor),
    "as_tensor": lambda data, dtype=None, **_: (
        _converted(data, dtype) if hasattr(data, "dim") else _tensor(data, dtype)
    ),
    "new_tensor": lambda x, data, dtype=None, **_: _tensor(data, dtype or x.dtype),
}
