"""Put all that a checkpoint holds of a model into it, and say what was left."""

import re
from collections.abc import Container
from dataclasses import dataclass, field
from types import NoneType
from typing import Any

import numpy as np
import torch
from torch import nn

from deploykit.errors import stage
from deploykit.frontends.pytorch.checkpoints.files import HYPER_PARAMETERS, Checkpoint, Key, load_weights
from deploykit.frontends.pytorch.checkpoints.pickles import Pickled, is_module
from deploykit.frontends.pytorch.checkpoints.reviving import EVERY_MODULES_OWN, Change, Reviver, plain_attribute
from deploykit.frontends.pytorch.checkpoints.settings import PROGRESS, TABLE
from deploykit.frontends.pytorch.checkpoints.trained_forms import settle
from deploykit.support.units import listed

_ADVICE = "Keep its values in tensors or plain attributes, or name a function that loads the model with torch.load."
_TRAINERS_OWN = re.compile(r"(.*_)?(opt|sched|rng|random|callbacks|loops|loss|hist)")
_ABSENT = object()


@dataclass
class Restored:
    notes: list[str] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)  # to plain attributes


def restore(module: nn.Module, checkpoint: Checkpoint, under: str | None, stated: Container[str]) -> Restored:
    """`stated` are the constructor's arguments that the recipe gives. They overrule attributes of their names."""
    reviver, file = Reviver(checkpoint.path, type(module), _ADVICE), checkpoint.path.name
    top = checkpoint.saved if isinstance(checkpoint.saved, dict) and not is_module(checkpoint.saved) else {}
    # The class's own way to take what it put into a Lightning checkpoint.
    if "state_dict" in top and hasattr(module, "on_load_checkpoint"):
        with stage(f"giving {file} to `on_load_checkpoint`"):
            module.on_load_checkpoint(reviver.value(top, "checkpoint"))
    prefix = load_weights(module, checkpoint, under)
    if is_module(whole := checkpoint.entries.get(prefix)):
        reviver.fill(whole, module, but=stated)
    elif is_module(argument := checkpoint.entries.get((HYPER_PARAMETERS, *prefix[1:]))):
        reviver.fill(argument, module, but=stated)
        load_weights(module, checkpoint, under)  # an argument's own may be from before training
    used = {name for name in top if prefix and name != prefix[0] and name not in stated and _is_for(module, name, top)}
    for name in sorted(used):
        wants_tensor = isinstance(plain_attribute(module, name, None), torch.Tensor)
        reviver.assign(module, name, top[name], name)
        if wants_tensor and isinstance(array := vars(module).get(name), np.ndarray):
            vars(module)[name] = torch.from_numpy(array.astype(np.float32) if array.dtype.kind == "f" else array)
    arrays = [key for key, x in checkpoint.entries.items() if _lies_beside(key, x, prefix) and key[0] not in used]
    beside = {".".join(key if key[:1] == prefix[:1] else key[:1]) for key in arrays}
    settle(module)
    restored = Restored(changes=reviver.changes)
    if reviver.changes:
        restored.notes.append(f"{file} also gave {listed(sorted(change.place for change in reviver.changes))}")
    if unused := [name for name in beside if name not in stated]:
        restored.notes.append(f"{file} also holds {listed(sorted(unused))}, which this model does not use")
    return restored


def _is_for(module: nn.Module, name: Any, entries: dict[Any, Any]) -> bool:
    """Whether an entry beside the weights is the value of a plain attribute. A table may be a config object's copy."""
    if not isinstance(name, str) or name in EVERY_MODULES_OWN or hasattr(nn.Module, name) or PROGRESS.fullmatch(name):
        return False
    if name in module._modules or (name in module._buffers and name not in module._non_persistent_buffers_set):
        return False
    own = plain_attribute(module, name, _ABSENT)
    return own is not _ABSENT and (type(entries[name]) is not dict or type(own) in (dict, NoneType))


def _lies_beside(key: Key, value: Any, prefix: Key) -> bool:
    """An array next to the weights, such as the mean of the training data or a running average of the weights."""
    is_array = isinstance(value, torch.Tensor) or (isinstance(value, Pickled) and value.name == "_reconstruct")
    if not is_array or key[: len(prefix)] == prefix:
        return False
    return len(key) == 1 or key[:1] == prefix[:1] or not (_TRAINERS_OWN.match(key[0]) or TABLE.fullmatch(key[0]))
