"""Load weights as users save them, and run no code from the file."""

import zipfile
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from deploykit.errors import DeploykitError
from deploykit.graph.files import MAX_BYTES

# A training checkpoint holds an optimizer's moments too.
MAX_CHECKPOINT_BYTES = 4 * MAX_BYTES
_MAX_NESTING = 4
_WRAPPERS = {"module", "_orig_mod"}  # what DataParallel and torch.compile add to each name
Key = tuple[str, ...]


def is_torchscript(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def load_weights(module: nn.Module, path: Path, under: str | None) -> list[str]:
    """Find the module's weights under whichever prefix the file has them. The result holds notes for the user."""
    own, saved = module.state_dict(), dict(_tensors(_read(path)))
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


def _tensors(saved: Any, key: Key = (), depth: int = 0) -> Iterator[tuple[Key, torch.Tensor]]:
    if isinstance(saved, torch.Tensor) and key:
        yield key, saved
    elif isinstance(saved, Mapping | list | tuple) and depth < _MAX_NESTING:
        for name, item in saved.items() if isinstance(saved, Mapping) else enumerate(saved):
            yield from _tensors(item, (*key, *str(name).split(".")), depth + 1)


def _read(path: Path) -> Any:
    if not path.is_file() or path.stat().st_size > MAX_CHECKPOINT_BYTES:
        raise DeploykitError(
            f"{path} must be one file of at most {MAX_CHECKPOINT_BYTES >> 30} GiB. Save a state_dict()."
        )
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        if is_torchscript(path):
            return torch.jit.load(path, map_location="cpu").state_dict()
        # Checkpoints hold settings of all sorts of classes. Each is read as a blank, and none of them is imported.
        classes = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
        blanks = [
            (type("Blank", (_BlankDict if name.lower().endswith("dict") else _Blank,), {}), name) for name in classes
        ]
        with torch.serialization.safe_globals(blanks):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as cause:
        raise DeploykitError(
            f"{path} is cut short, is no checkpoint, or holds code, which deploykit does not run. "
            "Save the weights again with torch.save(model.state_dict(), path)."
        ) from cause


class _Blank:
    def __init__(self, *arguments: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...


class _BlankDict:
    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()


def _listed(names: Collection[str], most: int = 6) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(sorted(names)[:most]) + rest
