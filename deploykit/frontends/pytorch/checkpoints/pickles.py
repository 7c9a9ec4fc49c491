"""Read what `torch.save` wrote as plain data. Nothing that the file names is imported or called."""

import pickle
import tarfile
import warnings
import zipfile
from collections import OrderedDict
from types import SimpleNamespace
from typing import Any, BinaryIO, Self, TypeGuard

import torch


class Pickled(dict[Any, Any]):
    """Stands for an object of any class, or for a function's result. It keeps the object's items and attributes."""

    module = name = ""  # of the class or function
    arguments: tuple[Any, ...] = ()
    state: Any = None
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        if cls.name == "OptimizedModule" and arguments:  # what torch.compile put around a module
            return arguments[0]
        made = super().__new__(cls)
        made.arguments = arguments
        return made

    def __init__(self, *arguments: Any, **keywords: Any) -> None: ...

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *arguments: Any) -> Self:
        return self

    def extend(self, items: Any) -> None:
        self.update(enumerate(items, len(self)))

    def append(self, item: Any) -> None:
        self.extend([item])


def is_reference(saved: Any) -> bool:
    """To a class or a function itself."""
    return isinstance(saved, type) and issubclass(saved, Pickled)


def attributes_of(saved: Any) -> dict[str, Any]:
    state = saved.state if isinstance(saved, Pickled) else None
    parts = state if isinstance(state, tuple) and len(state) == 2 else [state]  # a pair has the slots too
    return {name: x for part in parts if isinstance(part, dict) for name, x in part.items() if isinstance(name, str)}


def is_module(saved: Any) -> TypeGuard[Pickled]:
    return (
        isinstance(saved, Pickled) and isinstance(saved.state, dict) and isinstance(saved.state.get("_modules"), dict)
    )


def _tensor(*arguments: Any) -> torch.Tensor:
    """`conj` only sets a flag, which is saved beside the values."""
    tensor, flags = torch._utils._rebuild_tensor(*arguments[:4]), arguments[6] if arguments[6:] else {}
    tensor = tensor.conj_physical() if flags.get("conj") else tensor
    return -tensor if flags.get("neg") else tensor


class _Unpickler(pickle.Unpickler):
    def load(self) -> Any:
        # The format before PyTorch 1.6 stores each module's source too, on which torch.load may write a patch file.
        if stored := getattr(self, "persistent_load", None):
            self.persistent_load = lambda id: stored(id) if id[0] == "storage" else id[1]  # type: ignore[method-assign]
        return super().load()

    def find_class(self, module: str, name: str) -> Any:
        """Each answer is new or immutable, since a pickle can set attributes on whatever it is given."""
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "__builtin__" | "builtins", "set":
                return set
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda *arguments: _tensor(*arguments)
            case "torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return lambda tensor, *rest: tensor
            case "torch.nn.parameter", "Parameter":
                return lambda tensor, *rest: tensor
            case "torch._tensor", "_rebuild_from_type_v2":
                return lambda rebuild, subclass, arguments, state: rebuild(*arguments)
            case _:
                return type("Pickled", (Pickled,), {"module": module, "name": name})


def read_pickle(file: BinaryIO) -> Any:
    """Tensors, numbers, text and containers come back as they were, and every other object as a `Pickled`."""
    is_zip = zipfile.is_zipfile(file)
    file.seek(0)
    if not is_zip and tarfile.is_tarfile(file):
        raise ValueError("a tar archive, which torch.load would unpack")
    file.seek(0)
    # torch's own `weights_only` reader refuses any class that it does not know, and so every whole module.
    inert = SimpleNamespace(
        __name__="inert", Unpickler=_Unpickler, load=lambda file, **options: _Unpickler(file, **options).load()
    )
    with warnings.catch_warnings(action="ignore"):
        return torch.load(file, map_location="cpu", pickle_module=inert, weights_only=False, encoding="latin1")
