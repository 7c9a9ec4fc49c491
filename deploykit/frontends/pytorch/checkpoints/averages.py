"""Running averages that trainers keep beside the raw weights: of the parameters alone, and often in a list."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from deploykit.frontends.pytorch.checkpoints.trained_forms import Key

_AVERAGE = re.compile(r"(.*_)?(ema|swa|avg|averaged?|averaging|shadow|polyak)(_.*)?", re.IGNORECASE)


def averages(saved: Mapping[Key, Any], module: nn.Module) -> dict[Key, dict[str, torch.Tensor]]:
    """Each under the names that lead to it, with a value for each parameter that it covers."""
    groups = defaultdict[Key, dict[Key, Any]](dict)
    for key, x in saved.items():
        cut = next((n for n, part in enumerate(key[:-1], 1) if _AVERAGE.fullmatch(part)), 0)
        if cut and isinstance(x, torch.Tensor):
            groups[key[:cut]][key[cut:]] = x
    every = {name: x for name, x in module.named_parameters() if not nn.parameter.is_lazy(x)}
    trained, found = {name: x for name, x in every.items() if x.requires_grad}, {}
    for prefix, group in groups.items():
        if values := _matched(group, every) or _matched(group, trained):
            tied = module.named_parameters(remove_duplicate=False)
            found[prefix] = {name: values[id(x)] for name, x in tied if id(x) in values}
    return found


def _matched(group: Mapping[Key, torch.Tensor], parameters: Mapping[str, nn.Parameter]) -> dict[int, torch.Tensor]:
    """By name, or else in order. A decay or a count of updates may be among them."""
    by_name = {
        ".".join(key[cut:]): x for key, x in sorted(group.items(), key=_longest_first) for cut in range(len(key))
    }
    in_order = [x for key, x in group.items() if x.ndim or key[-1].isdigit()]
    for values in ([by_name.get(name) for name in parameters], in_order[: len(parameters)]):
        if [getattr(x, "shape", None) for x in values] == [x.shape for x in parameters.values()]:
            return dict(zip(map(id, parameters.values()), values, strict=True))
    return {}


def _longest_first(item: tuple[Key, Any]) -> int:
    """So that `head.bias` does not pass for `bias`."""
    return -len(item[0])
