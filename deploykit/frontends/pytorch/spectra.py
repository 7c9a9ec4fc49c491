"""ONNX has no complex tensors. While a model is captured, each is a pair of real ones."""

from collections.abc import Callable
from functools import partial, partialmethod
from typing import Any

import torch
from torch import Tensor

from deploykit.frontends.pytorch.internals import register_pytree_node

_OF_EITHER_PART = {"device", "dim", "ndim", "ndimension", "shape", "size", "numel", "nelement", "layout"}
_OF_EITHER_PART |= {"is_cpu", "is_cuda", "is_contiguous", "requires_grad"}
_PROPERTIES = {"T", "mT", "H", "mH", "data"}


class Spectrum:
    """A complex tensor. `capture/operators/complex_functions.py` has what can be done with one."""

    real: Tensor
    imag: Tensor

    def __init__(self, real: Tensor, imag: Tensor) -> None:
        vars(self).update(real=real, imag=imag)

    @property
    def dtype(self) -> torch.dtype:
        return self.real.dtype.to_complex()

    def __getattr__(self, name: str) -> Any:
        if name in _OF_EITHER_PART:
            return getattr(self.real, name)
        if name in _PROPERTIES:
            return self.method(name)
        if name.startswith("_") or not callable(getattr(Tensor, name, None)):
            raise AttributeError(f"a complex tensor has no `{name}` in ONNX")
        return partial(self.method, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("real", "imag", "data"):
            getattr(self, name)[...] = value
        elif name != "requires_grad":
            raise AttributeError(f"a complex tensor has no `{name}` in ONNX")

    def __len__(self) -> int:
        return len(self.real)

    def __iter__(self) -> Any:
        return iter(self.method("unbind"))

    def method(self, name: str, *args: Any, **kwargs: Any) -> Any:
        from deploykit.frontends.pytorch.capture.operators.complex_functions import (
            applied,  # which makes these in its turn
        )

        return applied(name, (self, *args), kwargs)

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Having this lets it pass for a tensor. The capture takes most calls before they come here."""
        return cls.method(args[0], function.__name__.partition(".")[0], *args[1:], **kwargs or {})


_ARITHMETIC = ("add", "sub", "mul", "matmul", "truediv", "pow")
for _name in (
    *("getitem", "setitem", "abs", "neg", "pos", "eq", "ne", "bool"),
    *(prefix + name for name in _ARITHMETIC for prefix in ("", "r", "i") if prefix + name != "imatmul"),
):
    setattr(Spectrum, f"__{_name}__", partialmethod(Spectrum.method, f"__{_name}__"))
register_pytree_node(Spectrum, lambda z: ([z.real, z.imag], None), lambda parts, _: Spectrum(*parts))
