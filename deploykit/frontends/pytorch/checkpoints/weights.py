"""Find a module's weights in a checkpoint, under whichever names they have there, and load them."""

from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from deploykit.errors import DeploykitError
from deploykit.frontends.pytorch.checkpoints.averages import averages
from deploykit.frontends.pytorch.checkpoints.beside import attribute_at
from deploykit.frontends.pytorch.checkpoints.files import HYPER_PARAMETERS, QUANTIZED, Checkpoint, has_packed
from deploykit.frontends.pytorch.checkpoints.pickles import is_module
from deploykit.frontends.pytorch.checkpoints.progress import is_trainers
from deploykit.frontends.pytorch.checkpoints.reviving import Reviver, are_alike
from deploykit.frontends.pytorch.checkpoints.trained_forms import Key, folded, make_room
from deploykit.support.units import listed

COMPILED, PARALLEL = "_orig_mod", "module"  # what torch.compile and DataParallel add to each name
_EXTRA_STATE = "_extra_state"  # what `get_extra_state` gave
_COUNTS = {"num_batches_tracked", "total_ops", "total_params"}  # of BatchNorm's training, and of the profiler thop
# What a training script did to the model, by the names that this leaves.
_TRAINING_STEPS = {
    "activation_post_process": "calls prepare_qat on",
    "parametrizations.": "parametrizes",
    "weight_u": "calls spectral_norm on",
}
Weights = dict[Key, Any]


def load_weights(module: nn.Module, checkpoint: Checkpoint, under: Key) -> Key:
    """The result is the prefix that the file has them under."""
    try:
        return _load(module, checkpoint, under)
    except DeploykitError as misfit:
        if has_packed(checkpoint.entries):
            raise DeploykitError(f"{checkpoint.path}: {QUANTIZED}") from misfit
        raise


def _load(module: nn.Module, checkpoint: Checkpoint, under: Key) -> Key:
    path, search = checkpoint.path, _Search(module, checkpoint)
    if not search.saved and not any(map(is_module, checkpoint.entries.values())):
        raise DeploykitError(f"{path} holds no named tensors. Save the model's state_dict().")
    if under and not any(key[: len(under)] == under for key in checkpoint.entries):
        tops = sorted({key[0] for key in checkpoint.entries if key})
        raise DeploykitError(f"{path} has no {'.'.join(under)!r}, only {listed(tops)}. Mend `weights_key`.")
    (prefix, found), names = search.chosen(under), search.names
    if is_module(checkpoint.entries.get(prefix)):  # it has no extra state apart from its attributes
        names = {key: name for key, name in names.items() if key[-1] != _EXTRA_STATE}
    make_room(module, {".".join(key): x for key, x in found.items() if isinstance(x, torch.Tensor)})
    own = module.state_dict(keep_vars=True)
    names |= {key: name for name in own if (key := tuple(name.split("."))) in found}
    found = {key: x for key, x in found.items() if key in names or not search.is_no_weight(prefix, key)}
    if faults := _faults({key: own[name] for key, name in names.items()}, found):
        advice = "Check the class and its `args`."
        extra = " ".join(".".join(key) for key in found if key not in names)
        if step := next((step for mark, step in _TRAINING_STEPS.items() if mark in extra), None):
            advice = f"Name a function that makes the model and {step} it, as training did."
        raise DeploykitError(f"{path} does not fit {type(module).__name__}. {faults} {advice}")

    reviver = Reviver(path, type(module), "Have `get_extra_state` return tensors and plain values.")
    weights = OrderedDict((name, reviver.value(found[key], name)) for key, name in names.items() if key in found)
    weights._metadata = getattr(own, "_metadata", None)  # type: ignore[attr-defined]  # or they pass for an old version's
    module.load_state_dict(weights, strict=False)
    return prefix


class _Search:
    def __init__(self, module: nn.Module, checkpoint: Checkpoint) -> None:
        self._module, self._checkpoint = module, checkpoint
        own = {tuple(name.split(".")): name for name in module.state_dict(keep_vars=True)}
        self._wrappers = {COMPILED, PARALLEL}
        if len(set(map(self._plain, own))) < len(own):  # one of its own layers has that name
            self._wrappers = {COMPILED}
        self.names = {self._plain(key): name for key, name in own.items()}
        saved = {self._renamed(key): x for key, x in checkpoint.entries.items() if key and _is_weight(key, x)}
        self.saved = folded(saved, lambda key: any(self._plain(key[cut:]) in self.names for cut in range(len(key))))

    def chosen(self, under: Key) -> tuple[Key, Weights]:
        """One set of weights, with its prefix. The user chooses among sets that differ."""
        every = self._sets(self.saved, ()) if self.saved else {}
        sets = self._sets({key: x for key, x in self.saved.items() if _starts(key, under)}, under) if under else every
        for prefix, raw in list(every.items())[:1]:
            rest = {key: x for key, x in self.saved.items() if self._plain(key[len(prefix) :]) not in self.names}
            rest |= {key: x for key, x in self.saved.items() if not _starts(key, prefix)}
            for place, average in averages(rest, self._module).items():
                if any(_starts(full, place) for full in every) or not (_starts(place, under) or _starts(under, place)):
                    continue
                completed = raw | {self._plain(tuple(name.split("."))): x for name, x in average.items()}
                sets = {prefix: completed} if under and _starts(under, place) else sets | {place: completed}
        first = next(iter(sets.items()), (under, {}))
        if not all(_are_the_same(first[1], other) for other in sets.values()):
            choices = " or ".join(f'"{".".join(prefix)}"' for prefix in sets)
            raise DeploykitError(
                f"{self._checkpoint.path} holds {len(sets)} sets of weights that fit. Set weights_key to {choices}."
            )
        return first

    def is_no_weight(self, prefix: Key, key: Key) -> bool:
        """Whether a tensor among the weights is the trainer's, or the value of a plain attribute."""
        if key[-1] in _COUNTS or (not prefix and is_trainers(key[0], self._checkpoint.top.get(key[0]))):
            return True
        place = attribute_at(self._module, key)
        if place is None or (*prefix, *key[: place.depth]) not in self._checkpoint.entries:
            return False
        return not isinstance(place.value, bool | None)  # as `bias` is, where the constructor left it out

    def _sets(self, saved: Weights, under: Key) -> dict[Key, Weights]:
        """Those that have the most of the module's names. A whole module comes first."""
        votes = Counter(key[:cut] for key in saved for cut in range(len(under), len(key)) if self._is_a_name(key[cut:]))
        best = [prefix for prefix, count in votes.items() if count == max(votes.values())]
        best = [prefix for prefix in best if prefix[:1] != (HYPER_PARAMETERS,)] or best
        best = [under] if under in best or not best else best
        best.sort(key=lambda prefix: not is_module(self._checkpoint.entries.get(prefix)))
        return {
            prefix: {self._plain(key[len(prefix) :]): x for key, x in saved.items() if _starts(key, prefix)}
            for prefix in best
        }

    def _is_a_name(self, key: Key) -> bool:
        return key[0] not in self._wrappers and self._plain(key) in self.names

    def _plain(self, key: Key) -> Key:
        return tuple(part for part in key if part not in self._wrappers)

    def _renamed(self, key: Key) -> Key:
        """A file may hold a state dict for each part, as in `encoder_state_dict` and `decoder_state_dict`."""
        part = key[0].removesuffix("_dict").removesuffix("_state")
        return (part, *key[1:]) if key[1:] and part in self._module._modules and key not in self.names else key


def _is_weight(key: Key, value: Any) -> bool:
    return key[-1] == _EXTRA_STATE or (isinstance(value, torch.Tensor) and _EXTRA_STATE not in key)


def _starts(key: Key, prefix: Key) -> bool:
    return key[: len(prefix)] == prefix


def _are_the_same(a: Weights, b: Weights) -> bool:
    return a.keys() == b.keys() and all(are_alike(a[key], b[key]) for key in a)


def _faults(own: Mapping[Key, Any], found: Weights) -> str:
    tensors = {key: x for key, x in own.items() if key[-1] != _EXTRA_STATE}
    # Tied weights may be saved under one of their names only.
    loaded = {x.data_ptr(): key for key, x in tensors.items() if key in found and x.numel()}
    ties = {key: loaded.get(x.data_ptr()) for key, x in tensors.items() if not nn.parameter.is_lazy(x)}
    faults = {
        "Missing": [".".join(key) for key in own if key not in found and not ties.get(key) and key[-1] not in _COUNTS],
        "Extra": [".".join(key) for key in found if key not in own],
        "Wrong shape": [
            f"{'.'.join(key)} is {list(found[key].shape)}, not {list(x.shape)}"
            for key, x in tensors.items()
            if key in found and found[key].shape != x.shape
        ],
        "Tied only in the class": [
            f"{'.'.join(key)} and {'.'.join(other)}"
            for key, other in ties.items()
            if other and key in found and own[key].is_set_to(own[other]) and not are_alike(found[key], found[other])
        ],
    }
    return " ".join(f"{kind}: {listed(sorted(keys))}." for kind, keys in faults.items() if keys)
