"""A sparse matrix that the model keeps, such as a reservoir's, is made dense for its products."""

from typing import Any

import torch
from torch import Tensor

from deploykit.frontends.pytorch.capture.tracing.constants import leaves, mapped
from deploykit.frontends.pytorch.capture.tracing.recording import recording, refusal
from deploykit.frontends.pytorch.internals import is_traced

_AS_IF_DENSE = {"__matmul__", "__rmatmul__", "addmm", "linear", "matmul", "mm", "mv", "spmm"}
_STAY_SPARSE = {"T", "coalesce", "cpu", "detach", "float", "t", "to", "transpose"}
_DENSE_FORMS: dict[str, Any] = {"_sparse_addmm": torch.addmm, "_sparse_mm": torch.mm, "to_dense": torch.clone}


def is_sparse(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout != torch.strided


def applied(function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    constants = recording().constants
    if name in _STAY_SPARSE and not any(map(is_traced, leaves((args, kwargs)))):
        return constants.call(function, *args, **kwargs)

    def dense(x: Any) -> Any:
        if not is_sparse(x):
            return x
        if is_traced(x) or not (name in _AS_IF_DENSE or name in _DENSE_FORMS):
            raise refusal("uses a sparse tensor, other than as a kept matrix in a product. Keep its `to_dense()`.")
        return constants.call(lambda x: x.detach().to_dense(), x)

    args, kwargs = mapped(dense, (args, kwargs))
    return _DENSE_FORMS.get(name, function)(*args, **kwargs)
