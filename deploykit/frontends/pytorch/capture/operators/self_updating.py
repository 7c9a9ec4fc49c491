"""What training leaves in a model: embeddings whose norms are bounded, and fake quantization."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from deploykit.frontends.pytorch.capture.tracing.recording import recording, refusal
from deploykit.frontends.pytorch.events import Unreadable


def _embedding(input: Tensor, weight: Tensor, *_: Any, max_norm: Any = None, norm_type: float = 2, **__: Any) -> Any:
    """PyTorch scales a row down to `max_norm` when it first looks it up. Here all of them are, beforehand."""
    if max_norm is None:
        return NotImplemented
    current = recording()
    if not current.constants.is_known(weight):
        raise refusal("bounds the norms of a table that it computes. Give it `table.renorm(2, 0, max_norm)` instead.")
    table = current.constants.call(lambda rows: rows.detach().renorm(norm_type, 0, max_norm), weight)
    current.names[id(table)] = current.names.get(id(weight), "constant")
    if not current.constants.call(torch.allclose, table, weight, rtol=1e-6, atol=0):
        reason = "an embedding's weights, whose rows `max_norm` rescales as their tokens come. Rescale them once, with "
        current.mark(Unreadable(reason + "`weight.renorm(2, 0, max_norm)`, and set `max_norm = None`."), [weight])
    return functional.embedding(input, table)


def _fake_quantize(input: Tensor, scale: Any, zero_point: Any, quant_min: int, quant_max: int) -> Tensor:
    """It stays float arithmetic: deploykit's own quantizer chooses the integers."""
    step, zero = (torch.as_tensor(x) for x in (scale, zero_point))
    step, zero = (x.reshape(()) if x.numel() == 1 else x for x in (step.float(), zero))
    steps = input * step.reciprocal()
    levels = (steps + zero).round() if zero.is_floating_point() else steps.round() + zero
    return (levels.clamp(quant_min, quant_max) - zero) * step


def _fake_quantize_channels(
    input: Tensor, scale: Tensor, zero_point: Tensor, axis: int, *args: Any, **keys: Any
) -> Any:
    shape = [-1, *[1] * (input.dim() - 1 - axis)]
    return _fake_quantize(input, scale.reshape(shape), zero_point.reshape(shape), *args, **keys)


def _observed_fake_quantize(x: Tensor, observes: Tensor, quantizes: Tensor, *rest: Any, **keys: Any) -> Any:
    """It works out its scale and zero point anew on each call, from the range that its observer has seen."""
    constants, (*buffers, _, least, most, axis), flags = recording().constants, rest[:8], rest[8:]
    if not all(map(constants.is_known, (observes, quantizes, *buffers))) or constants.call(bool, observes):
        raise refusal(
            "has an observer that moves its range with every call. "
            "Stop it with `model.apply(torch.ao.quantization.disable_observer)`."
        )
    if not constants.call(bool, quantizes):
        return x.clone()
    is_per_channel = flags[0] if flags else keys.get("per_row_fake_quant", False)

    def grid(*tensors: Tensor) -> list[Tensor]:
        copies = [each.clone() for each in tensors]
        probe = torch.zeros([*[1] * axis, len(copies[2]), 1] if is_per_channel else [1])
        torch.fused_moving_avg_obs_fake_quant(probe, *copies, *rest[4:], **keys)
        return copies[-2:]

    scale, zero_point = constants.call(grid, observes, quantizes, *buffers)
    if is_per_channel:
        return torch.fake_quantize_per_channel_affine(x, scale, zero_point, axis, least, most)
    return torch.fake_quantize_per_tensor_affine(x, scale, zero_point, least, most)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "embedding": _embedding,
    "fake_quantize_per_channel_affine": _fake_quantize_channels,
    "fake_quantize_per_tensor_affine": _fake_quantize,
    "fused_moving_avg_obs_fake_quant": _observed_fake_quantize,
}
