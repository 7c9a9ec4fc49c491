"""Weights that training left in another form than the constructor's: pruned, normalised, lazy or observed."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import prune

Key = tuple[str, ...]


def folded(saved: Mapping[Key, Any], names: Collection[Key]) -> dict[Key, Any]:
    """With each weight that was saved in two parts as one, unless the model has those parts too."""
    weights, own = dict(saved), {name[-2:] for name in names}
    for suffixes, fold in ((("_orig", "_mask"), torch.mul), (("_v", "_g"), _weight_norm)):
        for *place, last in [key for key in weights if key[-1].endswith(suffixes[0])]:
            stem = last.removesuffix(suffixes[0])
            keys = [(*place, stem + suffix) for suffix in suffixes]
            is_wanted = any(name[-1] == stem for name in own) and not {keys[0][-2:], keys[0][-1:]} & own
            if is_wanted and keys[1] in weights:
                weights[*place, stem] = fold(*(weights.pop(key).float() for key in keys))
    return weights


def _weight_norm(direction: torch.Tensor, length: torch.Tensor) -> torch.Tensor:
    return direction * length / direction.square().sum_to_size(length.shape).sqrt()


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
            elif name in part._buffers and (own is None or not own.numel() or is_observer):
                part._buffers[name] = tensor.float() if tensor.is_floating_point() else tensor.clone()
        if isinstance(part, LazyModuleMixin) and hasattr(part, "_load_hook") and not part.has_uninitialized_params():
            _end_laziness(part)


def _end_laziness(layer: Any) -> None:
    """As its first call would. That is no state of the model's."""
    if not type(layer).__module__.startswith("torch."):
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
