"""Load weights as users save them, and run no code from the file."""

import zipfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from deploykit.errors import DeploykitError, stage
from deploykit.frontends.pytorch.pickles import Pickled, read_pickle
from deploykit.graph.files import MAX_BYTES

# A training checkpoint holds an optimizer's moments too.
MAX_CHECKPOINT_BYTES = 4 * MAX_BYTES
MAX_ENTRIES = 1_000_000
_MAX_NESTING = 32
_PACKED = {"_packed_params", "_all_weight_values"}  # where PyTorch's quantized layers keep their weights
_WRAPPERS = {"module", "_orig_mod"}  # what DataParallel and torch.compile add to each name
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


def load_weights(module: nn.Module, path: Path, under: str | None) -> list[str]:
    """Find the module's weights under whichever prefix the file has them. The result holds notes for the user."""
    entries = list(islice(_entries(read_saved(path)), MAX_ENTRIES + 1))
    if len(entries) > MAX_ENTRIES:
        raise DeploykitError(f"{path} holds over {MAX_ENTRIES:,} values. Save only the model's state_dict().")
    try:
        return _load(module, {key: x for key, x in entries if key and isinstance(x, torch.Tensor)}, path, under)
    except DeploykitError as misfit:
        if _has_packed(key for key, _ in entries):
            raise DeploykitError(f"{path}: {QUANTIZED}") from misfit
        raise


def _load(module: nn.Module, saved: dict[Key, torch.Tensor], path: Path, under: str | None) -> list[str]:
    own = module.state_dict()
    if not saved:
        raise DeploykitError(f"{path} holds no named tensors. Save the model's state_dict().")
    names = {_plain(tuple(name.split("."))): name for name in own}
    prefix = tuple(under.split(".")) if under else ()
    scoped = {key: tensor for key, tensor in saved.items() if key[: len(prefix)] == prefix}
    if not scoped:
        raise DeploykitError(f"{path} has no {under!r}, only {_listed({key[0] for key in saved})}. Mend `weights_key`.")
    prefix = _best_prefix(scoped, names, path) or prefix
    found = {_plain(key[len(prefix) :]): tensor for key, tensor in scoped.items() if key[: len(prefix)] == prefix}

    # Tied weights may be saved under one of their names only.
    loaded = {own[name].data_ptr() for key, name in names.items() if key in found}
    missing = [name for key, name in names.items() if key not in found and own[name].data_ptr() not in loaded]
    extra = [".".join(key) for key in found if key not in names]
    misshapen = [
        f"{name} is {list(found[key].shape)}, not {list(own[name].shape)}"
        for key, name in names.items()
        if key in found and found[key].shape != own[name].shape
    ]
    faults = {"Missing": missing, "Extra": extra, "Wrong shape": misshapen}
    if told := " ".join(f"{kind}: {_listed(keys)}." for kind, keys in faults.items() if keys):
        raise DeploykitError(f"{path} does not fit {type(module).__name__}. {told} Check the class and its `args`.")
    module.load_state_dict({name: found[key] for key, name in names.items() if key in found}, strict=False)
    beside = [".".join(key) for key in scoped if key[: len(prefix)] != prefix and key[:1] == prefix[:1]]
    return [f"{path.name} also holds {_listed(beside)}, which this model does not use"] if beside else []


def _best_prefix(saved: Collection[Key], names: Collection[Key], path: Path) -> Key:
    votes = Counter(key[:cut] for key in saved for cut in range(len(key)) if _starts_a_name(key[cut:], names))
    best = [prefix for prefix, count in votes.items() if count == max(votes.values())]
    if len(best) > 1 and () not in best:
        choices = " or ".join(f'"{".".join(prefix)}"' for prefix in best)
        raise DeploykitError(f"{path} holds {len(best)} sets of weights that fit. Set weights_key to {choices}.")
    return min(best, key=len, default=())


def _starts_a_name(key: Key, names: Collection[Key]) -> bool:
    return key[0] not in _WRAPPERS and _plain(key) in names


def _plain(key: Key) -> Key:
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
    state = saved.state if isinstance(saved, Pickled) else None
    if isinstance(state, dict) and "_modules" in state:  # a whole module: what its state_dict() would hold
        parts = [*_children(state.get("_parameters")), *_children(state.get("_buffers")), *_children(state["_modules"])]
        transient = state.get("_non_persistent_buffers_set")
        return [(name, part) for name, part in parts if not (isinstance(transient, set) and name in transient)]
    if isinstance(saved, Mapping):
        return saved.items()
    # A list of numbers, such as each step's loss, may be long and holds no weights.
    items = enumerate(saved) if isinstance(saved, list | tuple) else ()
    return [(index, item) for index, item in items if not isinstance(item, int | float | str)]


def read_torchscript(path: Path) -> Any:
    if not hasattr(torch.jit, "load"):
        raise DeploykitError(
            f"{path} is a TorchScript file, which PyTorch {torch.__version__} no longer reads. "
            "Install one that does: pip install torch==2.13.0"
        )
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
        return read_pickle(path)
    except Exception as cause:
        raise DeploykitError(
            f"{path} is cut short, or torch.save did not write it. Save it again with torch.save."
        ) from cause


def _listed(names: Collection[str], most: int = 6) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(sorted(names)[:most]) + rest
