"""Read the tensors that `torch.save` wrote, without PyTorch. Nothing that the file names is imported or called."""

import pickle
import zipfile
from collections import OrderedDict
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from deploykit.errors import DeploykitError
from deploykit.samples.sample_source import check_size

SUFFIXES = (".pt", ".pth")
_STORAGES: dict[str, Any] = {
    "FloatStorage": "<f4",
    "DoubleStorage": "<f8",
    "HalfStorage": "<f2",
    "BFloat16Storage": ir.DataType.BFLOAT16.numpy(),
    "LongStorage": "<i8",
    "IntStorage": "<i4",
    "ShortStorage": "<i2",
    "CharStorage": "i1",
    "ByteStorage": "u1",
    "BoolStorage": "?",
}


def read_tensors(path: Path) -> Any:
    """Tensors come back as arrays, in the lists, tuples and dicts that held them."""
    if not zipfile.is_zipfile(path):
        raise DeploykitError("it is cut short, or torch.save of PyTorch 1.6 or newer did not write it. Save it again.")
    with zipfile.ZipFile(path) as archive:
        check_size(sum(member.file_size for member in archive.infolist()))
        try:
            return _Unpickler(archive).load()
        except (pickle.UnpicklingError, LookupError, AttributeError, OverflowError) as error:
            raise DeploykitError(f"it is damaged, or torch.save did not write it ({error}). Save it again.") from error


class _Unpickler(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile) -> None:
        folder = archive.namelist()[0].partition("/")[0]
        super().__init__(archive.open(f"{folder}/data.pkl"))
        self._storage = cache(lambda key: archive.read(f"{folder}/data/{key}"))

    def persistent_load(self, saved: Any) -> np.ndarray:
        _, kind, key, *_ = saved
        return np.frombuffer(self._storage(key), _STORAGES[kind])

    def find_class(self, module: str, name: str) -> Any:
        """Each answer is new or immutable, since a pickle can set attributes on whatever it is given."""
        if module == "torch" and name in _STORAGES:
            return name
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda *arguments: self._tensor(*arguments[:4])
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *rest: tensor
        raise DeploykitError(
            f"it holds a pickled {module}.{name}, which could run code. Save only tensors, in tuples, lists or dicts."
        )

    def _tensor(self, storage: np.ndarray, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> np.ndarray:
        size = storage.itemsize
        if not storage.size and all(shape):  # numpy refuses a view that leaves any other buffer
            raise EOFError("a tensor has no values")
        view = np.ndarray(shape, storage.dtype, storage.view(np.uint8), offset * size, [n * size for n in strides])
        check_size(view.nbytes)
        return view.astype(np.float32) if view.dtype == _STORAGES["BFloat16Storage"] else view
