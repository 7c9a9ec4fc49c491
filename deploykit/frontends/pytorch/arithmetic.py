"""Functions that are tensor methods too, and that PyTorch's exporter refuses or gets wrong."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def atan2(input: Tensor, other: Tensor) -> Tensor:
    """The exporter's own gives NaN at the origin, and -pi for pi. Here a zero has no sign."""
    angle = (input.abs() / torch.where((input == 0) & (other == 0), 1.0, other.abs())).atan()
    angle = torch.where(other < 0, torch.pi - angle, angle)
    return torch.where(input < 0, -angle, angle)


def _floor_divide(input: Any, other: Any) -> Tensor:
    """The exporter's own rounds towards zero. That suits a size, whose formula then stays plain."""
    input = torch.as_tensor(input) if isinstance(input, int | float) else input
    if torch.result_type(input, other).is_floating_point:
        return torch.div(input, other, rounding_mode="floor")
    is_size = torch.jit.is_tracing() and _is_size(torch._C._get_value_trace(input).node()) and input >= 0 and other > 0
    return torch.ops.aten.floor_divide(input if is_size else input - input % other, other)


def _is_size(node: Any) -> bool:
    """Whether a trace made it from sizes with no subtraction."""
    if node.kind() in ("aten::add", "aten::mul", "aten::floor_divide", "prim::NumToTensor"):
        return all(_is_size(value.node()) for value in node.inputs())
    return node.kind() in ("aten::size", "prim::Constant")


def _cumsum(input: Tensor, *args: Any, original: Any = torch.cumsum, **keys: Any) -> Tensor:
    """The exporter's own leaves a mask as bools, which ONNX does not add."""
    return original(input.long() if input.dtype == torch.bool else input, *args, **keys)


def _index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    """The exporter's own adds only one of the rows that share an index."""
    places = index.reshape([-1 if axis == dim % input.dim() else 1 for axis in range(input.dim())])
    return input.scatter_add(dim, places.long().expand_as(source), source * alpha)


def _narrow(input: Tensor, dim: int, start: Any, length: Any) -> Tensor:
    """The exporter's own is empty when a negative start runs to the end."""
    first = start + input.size(dim) if start < 0 else start
    return input[*[slice(None)] * (dim % input.dim()), first : first + length]


def _roll(input: Tensor, shifts: Any, dims: Any = None) -> Tensor:
    """The exporter's own is wrong for a shift that is longer than its axis."""
    if dims is None:
        return _roll(input.flatten(), shifts, 0).reshape(input.shape)
    for shift, axis in zip(*(x if isinstance(x, tuple | list) else [x] for x in (shifts, dims)), strict=True):
        input = input.index_select(axis, (torch.arange(input.size(axis)) - shift) % input.size(axis))
    return input


def _diff(input: Tensor, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    x = torch.cat([part for part in (prepend, input, append) if part is not None], dim).transpose(dim, 0)
    for _ in range(n):
        x = x[1:] - x[:-1]
    return x.transpose(dim, 0)


def _take_along_dim(input: Tensor, indices: Tensor, dim: int) -> Tensor:
    shape = [-1 if axis == dim % input.dim() else n for axis, n in enumerate(input.shape)]
    return input.gather(dim, indices.expand(shape))


METHODS: dict[str, Callable[..., Tensor]] = {
    "atan2": atan2,
    "count_nonzero": lambda input, dim=None: (input != 0).sum() if dim is None else (input != 0).sum(dim),
    "cumsum": _cumsum,
    "diff": _diff,
    "floor_divide": _floor_divide,
    "index_add": _index_add,
    "logaddexp": lambda input, other: torch.stack(torch.broadcast_tensors(input, other)).logsumexp(0),
    "narrow": _narrow,
    "roll": _roll,
    "take_along_dim": _take_along_dim,
}
