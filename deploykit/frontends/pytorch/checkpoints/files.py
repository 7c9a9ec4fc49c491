"""Read a checkpoint as users save it, and run no code from the file."""

import json
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from torch import nn

from deploykit.errors import DeploykitError, stage
from deploykit.frontends.pytorch.checkpoints.pickles import Pickled, attributes_of, is_module, read_pickle
from deploykit.frontends.pytorch.checkpoints.trained_forms import Key
from deploykit.frontends.pytorch.internals import script_attributes
from deploykit.graph.files import MAX_BYTES

# A training checkpoint holds an optimizer's moments too.
MAX_CHECKPOINT_BYTES = 4 * MAX_BYTES
MAX_ENTRIES = 1_000_000
HYPER_PARAMETERS = "hyper_parameters"  # Lightning's table of the constructor's arguments, which may be whole modules
_MAX_NESTING = 32
_PACKED = {"_packed_params", "_all_weight_values"}  # where PyTorch's quantized layers keep their weights
QUANTIZED = (
    "PyTorch has quantized this model, as quantize_dynamic does. "
    "Bring the float weights from before that step, and use `deploykit quantize`."
)


def is_torchscript(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith("/constants.pkl") for name in archive.namelist())
    except zipfile.BadZipFile:
        return False


def is_quantized(module: nn.Module) -> bool:
    parts = dict(module.named_modules())
    return has_packed(tuple(name.split(".")) for name in parts) or any(
        ".quantized." in type(part).__module__ for part in parts.values()
    )


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    saved: Any  # as `read_pickle` gives it
    entries: dict[Key, Any]  # every value in it, under the names that lead there

    @classmethod
    def read(cls, path: Path) -> Self:
        entries = list(islice(_entries(saved := _with_tables(read_saved(path)), set()), MAX_ENTRIES + 1))
        if len(entries) > MAX_ENTRIES:
            raise DeploykitError(f"{path} holds over {MAX_ENTRIES:,} values. Save only the model's state_dict().")
        return cls(path, saved, dict(entries))

    @property
    def top(self) -> dict[str, Any]:
        """The entries of its outermost dict."""
        items = self.saved.items() if isinstance(self.saved, dict) and not is_module(self.saved) else ()
        return {name: x for name, x in items if isinstance(name, str)}

    def whole(self, cls: type, under: Key) -> Pickled | None:
        """A module of this class that was saved whole: among the chosen weights, or as the model beside them."""
        wholes = {key: x for key, x in self.entries.items() if is_module(x) and x.name == cls.__qualname__}
        keys = [key for key in wholes if key[: len(under)] == under] or [key for key in wholes if key == ("model",)]
        return wholes[min(keys, key=len)] if keys else None


def has_packed(keys: Iterable[Key]) -> bool:
    return any(_PACKED.intersection(key) for key in keys)


def _with_tables(saved: Any) -> Any:
    """Settings may be saved as JSON."""
    for name, x in list(saved.items()) if isinstance(saved, dict) else ():
        if isinstance(x, str) and x.startswith("{"):
            saved[name] = _parsed(x)
    return saved


def _parsed(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return text


def _entries(saved: Any, seen: set[int], key: Key = (), around: tuple[int, ...] = ()) -> Iterator[tuple[Key, Any]]:
    """Every value in the file, with the names that lead to it.

    `around` identifies the containers on the way, and `seen` the objects so far, which may all refer to each other.
    """
    yield key, saved
    if id(saved) in around or id(saved) in seen or len(around) == _MAX_NESTING:
        return
    if attributes_of(saved) and not is_module(saved):
        seen.add(id(saved))
    for name, item in _children(saved):
        yield from _entries(item, seen, (*key, *str(name).split(".")), (*around, id(saved)))


def _children(saved: Any) -> Iterable[tuple[Any, Any]]:
    if is_module(saved):  # what its state_dict() would hold
        state = saved.state
        parts = [*_children(state.get("_parameters")), *_children(state.get("_buffers")), *_children(state["_modules"])]
        transient = state.get("_non_persistent_buffers_set")
        return [(name, part) for name, part in parts if not (isinstance(transient, set) and name in transient)]
    if isinstance(saved, Mapping):
        return (attributes_of(saved) | dict(saved)).items()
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
        return _script_state(read_torchscript(path))
    try:
        if path.suffix.lower() == ".safetensors":
            return _read_safetensors(path)
        with path.open("rb") as file:
            return read_pickle(file)
    except Exception as cause:
        raise DeploykitError(
            f"{path} is cut short, or torch.save did not write it. Save it again with torch.save."
        ) from cause


def _script_state(script: Any) -> dict[str, Any]:
    """With the tensors and numbers in the plain attributes of the user's own layers."""
    state = dict(script.state_dict())
    for path, layer in script.named_modules():
        for name, x in () if hasattr(nn, layer.original_name) else script_attributes(layer).items():
            if all(isinstance(each, torch.Tensor | int | float | str) for each in (x if isinstance(x, list) else [x])):
                state.setdefault(f"{path}.{name}".lstrip("."), x)
    return state


def _read_safetensors(path: Path) -> dict[str, Any]:
    with safetensors.safe_open(path, "pt") as file:
        settings = {name: _parsed(text) for name, text in (file.metadata() or {}).items() if name != "format"}
    return {"metadata": settings} | safetensors.torch.load_file(path)
