"""Put all that a checkpoint holds of a model into it, and say what was left."""

from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from deploykit.frontends.pytorch.checkpoints import Checkpoint, Key, listed, load_weights
from deploykit.frontends.pytorch.pickles import Pickled, is_module
from deploykit.frontends.pytorch.reviving import Change, Reviver
from deploykit.frontends.pytorch.trained_forms import settle

_ADVICE = "Keep its values in tensors or plain attributes, or name a function that loads the model with torch.load."


@dataclass
class Restored:
    notes: list[str] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)  # to plain attributes


def restore(module: nn.Module, checkpoint: Checkpoint, under: str | None, stated: Container[str]) -> Restored:
    """`stated` are the constructor's arguments that the recipe gives. They overrule attributes of their names."""
    prefix = load_weights(module, checkpoint, under)
    reviver, file = Reviver(checkpoint.path, type(module), _ADVICE), checkpoint.path.name
    if is_module(whole := checkpoint.entries.get(prefix)):
        reviver.fill(whole, module, but=stated)
    beside = {key: x for key, x in checkpoint.entries.items() if _lies_beside(key, x, prefix)}
    for key in [key for key in beside if len(key) == 1 and hasattr(vars(module).get(key[0]), "shape")]:
        reviver.assign(module, key[0], beside.pop(key), key[0])
    settle(module)
    restored = Restored(changes=reviver.changes)
    if reviver.changes:
        restored.notes.append(f"{file} also gave {listed([change.place for change in reviver.changes])}")
    if unused := [".".join(key) for key in beside if ".".join(key) not in stated]:
        restored.notes.append(f"{file} also holds {listed(unused)}, which this model does not use")
    return restored


def _lies_beside(key: Key, value: Any, prefix: Key) -> bool:
    """An array next to the weights, such as the mean of the training data. An optimizer's lie deeper."""
    is_array = isinstance(value, torch.Tensor) or (isinstance(value, Pickled) and value.name == "_reconstruct")
    return is_array and key[: len(prefix)] != prefix and (len(key) == 1 or key[:1] == prefix[:1])
