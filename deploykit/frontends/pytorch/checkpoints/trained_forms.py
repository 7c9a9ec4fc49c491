"""Weights that training left in another form than the constructor's: pruned, normalised, lazy or observed."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import prune

from deploykit.frontends.pytorch.classes import is_pytorchs

Key = tuple[str, ...]


def _weight_norm(direction: torch.Tensor, length: torch.Tensor) -> torch.Tensor:
    return direction * length / direction.square().sum_to_size(length.shape).sqrt()


_PRUNED, _HOOKED = ("{}_orig", "{}_mask"), ("{}_v", "{}_g")
_PARAMETRIZED = "parametrizations.{}.original1", "parametrizations.{}.original0"
# The names of a weight's two parts, what makes one of them, and PyTorch's other names for the same parts.
_FORMS = (
    (_PRUNED, torch.mul, _PRUNED),
    (_HOOKED, _weight_norm, _PARAMETRIZED),
    (_PARAMETRIZED, _weight_norm, _HOOKED),
)


def folded(saved: Mapping[Key, Any], has: Callable[[Key], bool]) -> dict[Key, Any]:
    """With each weight that was saved in two parts as the model `has` it: whole, or in parts of either spelling."""
    weights = dict(saved)
    for form, fold, other in _FORMS:
        pattern = re.compile(r"(.*\.|)" + form[0].format(r"(\w+)"))
        for match in filter(None, [pattern.fullmatch(".".join(key)) for key in weights]):
            whole, *keys = (tuple((match[1] + name.format(match[2])).split(".")) for name in ("{}", *form, *other))
            parts, others = keys[:2], keys[2:]
            if has(parts[0]) or parts[1] not in weights:
                continue
            if has(others[0]):
                weights.update(zip(others, [weights.pop(key) for key in parts], strict=True))
            elif has(whole) and _spreads_over(weights[parts[1]], weights[parts[0]]):
                weights[whole] = fold(*(weights.pop(key).float() for key in parts))
    return weights


def _spreads_over(factor: torch.Tensor, weight: torch.Tensor) -> bool:
    """Unlike the factors of a product of low rank, which a parametrization would save under the same names."""
    sizes = zip(factor.shape, weight.shape, strict=False)
    return factor.ndim in (0, weight.ndim) and all(own in (1, size) for own, size in sizes)


def make_room(module: nn.Module, saved: Mapping[str, torch.Tensor]) -> None:
    """Give their saved shapes to the tensors that get one only from the data."""
    for path, part in module.named_modules(remove_duplicate=False):
        if isinstance(part, torch.jit.ScriptModule):
            continue
        is_observer = type(part).__module__.startswith("torch.ao.quantization")
        for name, own in (part._parameters | part._buffers).items():
            if (tensor := saved.get(f"{path}.{name}".removeprefix("."))) is None:
                continue
            if nn.parameter.is_lazy(own):
                own.materialize(tensor.shape)
            elif name in part._buffers and (
                own is None or not own.numel() or is_observer or _is_too_narrow(own, tensor)
            ):
                part._buffers[name] = tensor.float() if tensor.is_floating_point() else tensor.clone()
        if isinstance(part, LazyModuleMixin) and hasattr(part, "_load_hook") and not part.has_uninitialized_params():
            _end_laziness(part)


def _is_too_narrow(own: torch.Tensor, saved: torch.Tensor) -> bool:
    """As a buffer is that starts as `torch.tensor(0)` and is given a mean."""
    is_cut = own.shape == saved.shape and saved.is_floating_point() and not torch.can_cast(saved.dtype, own.dtype)
    return is_cut and not torch.equal(saved.to(own.dtype).to(saved.dtype), saved)


def _end_laziness(layer: Any) -> None:
    """As its first call would. That is no state of the model's."""
    if not is_pytorchs(type(layer)):
        return
    if hasattr(layer, "in_features"):
        layer.in_features = layer.weight.shape[1]
    elif hasattr(layer, "in_channels"):
        layer.in_channels = len(layer.weight) if layer.transposed else layer.weight.shape[1] * layer.groups
    else:
        layer.num_features = len(layer.weight if layer.affine else layer.running_mean)
    for hook in ("_initialize_hook", "_load_hook"):
        vars(layer).pop(hook).remove()
    layer.__class__ = layer.cls_to_become


def settle(module: nn.Module) -> None:
    """End what only training needs: masks are applied once, and observers stop moving the ranges."""
    for part in module.modules():
        for hook in list(part._forward_pre_hooks.values()):
            if isinstance(hook, prune.BasePruningMethod):
                prune.remove(part, hook._tensor_name)
        if isinstance(part, torch.ao.quantization.FakeQuantizeBase):
            part.disable_observer()
