"""Load weights as users save them, and run no code from the file."""

import zipfile
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from torch import nn

from deploykit.errors import DeploykitError, stage
from deploykit.frontends.pytorch.checkpoints.pickles import is_module, read_pickle
from deploykit.frontends.pytorch.checkpoints.reviving import Reviver
from deploykit.frontends.pytorch.checkpoints.trained_forms import folded, make_room
from deploykit.graph.files import MAX_BYTES
from deploykit.support.units import listed

# A training checkpoint holds an optimizer's moments too.
MAX_CHECKPOINT_BYTES = 4 * MAX_BYTES
MAX_ENTRIES = 1_000_000
HYPER_PARAMETERS = "hyper_parameters"  # Lightning's table of the constructor's arguments, which may be whole modules
_MAX_NESTING = 32
_PACKED = {"_packed_params", "_all_weight_values"}  # where PyTorch's quantized layers keep their weights
_WRAPPERS = {"module", "_orig_mod"}  # what DataParallel and torch.compile add to each name
_EXTRA_STATE = "_extra_state"  # what `get_extra_state` gave
# What a training script did to the model, by the names that this leaves.
_TRAINING_STEPS = {
    "activation_post_process": "calls prepare_qat on",
    "parametrizations.": "parametrizes",
    "weight_u": "calls spectral_norm on",
}
QUANTIZED = (
    "PyTorch has quantized this model, as quantize_dynamic does. "
    "Bring the float weights from before that step, and use `deploykit quantize`."
)
Key = tuple[str, ...]


def is_torchscript(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith("/constants.pkl") for name in archive.namelist())
    except zipfile.BadZipFile:
        return False


def is_quantized(module: nn.Module) -> bool:
    parts = dict(module.named_modules())
    return _has_packed(tuple(name.split(".")) for name in parts) or any(
        ".quantized." in type(part).__module__ for part in parts.values()
    )


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    saved: Any  # as `read_pickle` gives it
    entries: dict[Key, Any]  # every value in it, under the names that lead there

    @classmethod
    def read(cls, path: Path) -> Self:
        entries = list(islice(_entries(saved := read_saved(path)), MAX_ENTRIES + 1))
        if len(entries) > MAX_ENTRIES:
            raise DeploykitError(f"{path} holds over {MAX_ENTRIES:,} values. Save only the model's state_dict().")
        return cls(path, saved, dict(entries))


def load_weights(module: nn.Module, checkpoint: Checkpoint, under: str | None) -> Key:
    """Find the module's weights under whichever prefix the file has them, which is the result."""
    try:
        return _load(module, checkpoint, under)
    except DeploykitError as misfit:
        if _has_packed(checkpoint.entries):
            raise DeploykitError(f"{checkpoint.path}: {QUANTIZED}") from misfit
        raise


def _load(module: nn.Module, checkpoint: Checkpoint, under: str | None) -> Key:
    path, own = checkpoint.path, module.state_dict(keep_vars=True)
    saved = {key: x for key, x in checkpoint.entries.items() if key and _is_weight(key, x)}
    is_whole = any(map(is_module, checkpoint.entries.values()))
    if not saved and not is_whole:
        raise DeploykitError(f"{path} holds no named tensors. Save the model's state_dict().")
    names = {plain(tuple(name.split("."))): name for name in own}
    prefix = tuple(under.split(".")) if under else ()
    if prefix and not any(key[: len(prefix)] == prefix for key in checkpoint.entries):
        tops = {key[0] for key in checkpoint.entries if key}
        raise DeploykitError(f"{path} has no {under!r}, only {listed(sorted(tops))}. Mend `weights_key`.")
    scoped = {key: tensor for key, tensor in saved.items() if key[: len(prefix)] == prefix}
    scoped = folded(scoped, lambda key: any(plain(key[cut:]) in names for cut in range(len(key))))
    prefix = _best_prefix(scoped, names, path) or prefix
    found = {plain(key[len(prefix) :]): tensor for key, tensor in scoped.items() if key[: len(prefix)] == prefix}
    if is_module(checkpoint.entries.get(prefix)):  # it has no extra state apart from its attributes
        names = {key: name for key, name in names.items() if key[-1] != _EXTRA_STATE}
    make_room(module, {".".join(key): x for key, x in found.items() if isinstance(x, torch.Tensor)})
    own = module.state_dict(keep_vars=True)
    names |= {key: name for name in own if (key := tuple(name.split("."))) in found}
    _check_fit(module, {key: own[name] for key, name in names.items()}, found, path)

    reviver = Reviver(path, type(module), "Have `get_extra_state` return tensors and plain values.")
    weights = OrderedDict((name, reviver.value(found[key], name)) for key, name in names.items() if key in found)
    weights._metadata = getattr(own, "_metadata", None)  # type: ignore[attr-defined]  # or they pass for an old version's
    module.load_state_dict(weights, strict=False)
    return prefix


def _is_weight(key: Key, value: Any) -> bool:
    return key[-1] == _EXTRA_STATE or (isinstance(value, torch.Tensor) and _EXTRA_STATE not in key)


def _check_fit(module: nn.Module, own: dict[Key, Any], found: dict[Key, Any], path: Path) -> None:
    tensors = {key: x for key, x in own.items() if key[-1] != _EXTRA_STATE}
    # Tied weights may be saved under one of their names only.
    loaded = {x.data_ptr() for key, x in tensors.items() if key in found}
    tied = {key for key, x in tensors.items() if not nn.parameter.is_lazy(x) and x.data_ptr() in loaded}
    missing = [".".join(key) for key in own if key not in found and key not in tied]
    extra = [".".join(key) for key in found if key not in own]
    misshapen = [
        f"{'.'.join(key)} is {list(found[key].shape)}, not {list(x.shape)}"
        for key, x in tensors.items()
        if key in found and found[key].shape != x.shape
    ]
    faults = {"Missing": missing, "Extra": extra, "Wrong shape": misshapen}
    if told := " ".join(f"{kind}: {listed(sorted(keys))}." for kind, keys in faults.items() if keys):
        advice = "Check the class and its `args`."
        if step := next((step for mark, step in _TRAINING_STEPS.items() if mark in " ".join(extra)), None):
            advice = f"Name a function that makes the model and {step} it, as training did."
        raise DeploykitError(f"{path} does not fit {type(module).__name__}. {told} {advice}")


def _best_prefix(saved: Collection[Key], names: Collection[Key], path: Path) -> Key:
    votes = Counter(key[:cut] for key in saved for cut in range(len(key)) if _starts_a_name(key[cut:], names))
    best = [prefix for prefix, count in votes.items() if count == max(votes.values())]
    best = [prefix for prefix in best if prefix[:1] != (HYPER_PARAMETERS,)] or best
    if len(best) > 1 and () not in best:
        choices = " or ".join(f'"{".".join(prefix)}"' for prefix in best)
        raise DeploykitError(f"{path} holds {len(best)} sets of weights that fit. Set weights_key to {choices}.")
    return min(best, key=len, default=())


def _starts_a_name(key: Key, names: Collection[Key]) -> bool:
    return key[0] not in _WRAPPERS and plain(key) in names


def plain(key: Key) -> Key:
    return tuple(part for part in key if part not in _WRAPPERS)


def _has_packed(keys: Iterable[Key]) -> bool:
    return any(_PACKED.intersection(key) for key in keys)


def _entries(saved: Any, key: Key = (), around: tuple[int, ...] = ()) -> Iterator[tuple[Key, Any]]:
    """Every value in the file, with the names that lead to it. `around` identifies the containers on the way."""
    yield key, saved
    if id(saved) in around or len(around) == _MAX_NESTING:
        return
    for name, item in _children(saved):
        yield from _entries(item, (*key, *str(name).split(".")), (*around, id(saved)))


def _children(saved: Any) -> Iterable[tuple[Any, Any]]:
    if is_module(saved):  # what its state_dict() would hold
        state = saved.state
        parts = [*_children(state.get("_parameters")), *_children(state.get("_buffers")), *_children(state["_modules"])]
        transient = state.get("_non_persistent_buffers_set")
        return [(name, part) for name, part in parts if not (isinstance(transient, set) and name in transient)]
    if isinstance(saved, Mapping):
        return saved.items()
    # A list of numbers, such as each step's loss, may be long and holds no weights.
    items = enumerate(saved) if isinstance(saved, list | tuple) else ()
    return [(index, item) for index, item in items if not isinstance(item, int | float | str)]


def read_torchscript(path: Path) -> Any:
    with stage(f"reading {path}"):
        return torch.jit.load(path, map_location="cpu")


def read_saved(path: Path) -> Any:
    if not path.is_file() or path.stat().st_size > MAX_CHECKPOINT_BYTES:
        raise DeploykitError(
            f"{path} must be one file of at most {MAX_CHECKPOINT_BYTES >> 30} GiB. Save a state_dict()."
        )
    if is_torchscript(path):
        return read_torchscript(path).state_dict()
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        with path.open("rb") as file:
            return read_pickle(file)
    except Exception as cause:
        raise DeploykitError(
            f"{path} is cut short, or torch.save did not write it. Save it again with torch.save."
        ) from cause
