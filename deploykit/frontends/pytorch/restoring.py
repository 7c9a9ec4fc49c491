"""Put all that a checkpoint holds of a model into it, and say what was left."""

from collections.abc import Container
from dataclasses import dataclass, field
from types import NoneType
from typing import Any

import torch
from torch import nn

from deploykit.errors import stage
from deploykit.frontends.pytorch.checkpoints import Checkpoint, Key, listed, load_weights
from deploykit.frontends.pytorch.pickles import Pickled, is_module
from deploykit.frontends.pytorch.reviving import EVERY_MODULES_OWN, Change, Reviver
from deploykit.frontends.pytorch.settings import PROGRESS
from deploykit.frontends.pytorch.trained_forms import settle

_ADVICE = "Keep its values in tensors or plain attributes, or name a function that loads the model with torch.load."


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
    used = {name for name in top if prefix and name != prefix[0] and name not in stated and _is_for(module, name, top)}
    for name in sorted(used):
        reviver.assign(module, name, top[name], name)
    beside = [key for key, x in checkpoint.entries.items() if _lies_beside(key, x, prefix) and key[0] not in used]
    settle(module)
    restored = Restored(changes=reviver.changes)
    if reviver.changes:
        restored.notes.append(f"{file} also gave {listed([change.place for change in reviver.changes])}")
    if unused := [".".join(key) for key in beside if ".".join(key) not in stated]:
        restored.notes.append(f"{file} also holds {listed(unused)}, which this model does not use")
    return restored


def _is_for(module: nn.Module, name: Any, entries: dict[Any, Any]) -> bool:
    """Whether an entry beside the weights is the value of a plain attribute. A table may be a config object's copy."""
    if name not in vars(module) or name in EVERY_MODULES_OWN or PROGRESS.fullmatch(name):
        return False
    return type(entries[name]) is not dict or type(vars(module)[name]) in (dict, NoneType)


def _lies_beside(key: Key, value: Any, prefix: Key) -> bool:
    """An array next to the weights, such as the mean of the training data. An optimizer's lie deeper."""
    is_array = isinstance(value, torch.Tensor) or (isinstance(value, Pickled) and value.name == "_reconstruct")
    return is_array and key[: len(prefix)] != prefix and (len(key) == 1 or key[:1] == prefix[:1])
