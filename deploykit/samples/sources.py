"""Every form of DATA, as a list of samples that are read only on demand."""

import math
import re
import shutil
import weakref
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from tokenize import TokenError
from typing import IO, Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from deploykit.errors import DeploykitError
from deploykit.samples.interface import Arrays

Data = str | Path | Iterable[Any]
MAX_SAMPLE_BYTES = 2 << 30
MAX_SAMPLES = 1_000_000
ONNX_FOLDER = re.compile(r"test_data_set_\d+")
DAMAGE = (
    ValueError,
    TypeError,
    EOFError,
    RuntimeError,
    SyntaxError,
    TokenError,
    zipfile.BadZipFile,
    zlib.error,
    DecodeError,
)


@dataclass(frozen=True, slots=True)
class Source:
    name: str
    place: str  # for messages
    reader: Callable[[], Arrays]

    def read(self) -> Arrays:
        try:
            return self.reader()
        except DeploykitError as error:
            raise DeploykitError(f"{self.place}: {error}") from error
        except OSError as error:
            raise DeploykitError(f"{self.place}: it cannot be read ({error.strerror or error}).") from error
        except DAMAGE as error:
            raise DeploykitError(
                f"{self.place}: it is damaged, or not numpy's format ({error}). Save it again."
            ) from error


def find_sources(data: Data, inputs: Sequence[str]) -> list[Source]:
    sources = _on_disk(Path(data), inputs) if isinstance(data, str | Path) else _in_memory(data, inputs)
    if not sources:
        raise DeploykitError("there are no samples in the data. A generator can be read only once.")
    return sources


def first_arrays(data: Data, inputs: Sequence[str]) -> Arrays:
    """The first sample as it was saved, for when there is no model yet to check it against."""
    return find_sources(data, inputs)[0].read()


def save_arrays(path: Path, arrays: Arrays, comment: bytes = b"") -> None:
    """Like `numpy.savez`, but any name is allowed, and the same arrays give the same bytes."""
    with zipfile.ZipFile(path, "w") as archive:
        archive.comment = comment
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def read_npz(path: Path) -> Arrays:
    with zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        _check_size(sum(member.file_size for member in members))
        return {m.filename.removesuffix(".npy"): _read_array(archive.open(m), m.file_size) for m in members}


def _on_disk(path: Path, inputs: Sequence[str]) -> list[Source]:
    if not path.exists():
        raise DeploykitError(f"{path} does not exist. Give a folder with one .npz file per sample.")
    paths = [path] if path.is_file() or _reader(path) else [p for p in path.iterdir() if not p.name.startswith(".")]
    readers = {p: reader for p in sorted(paths, key=_natural_order) if (reader := _reader(p))}
    if len(inputs) > 1 and set(readers.values()) != {_read_npy}:
        readers = {p: reader for p, reader in readers.items() if reader is not _read_npy}
    if not readers:
        raise DeploykitError(f"{path} holds no samples. Give .npz files, .npy files or test_data_set_N folders.")
    name, count = Counter(p.stem for p in readers).most_common(1)[0]
    if count > 1:
        raise DeploykitError(f"{path} holds {count} samples named {name!r}. Rename or remove one.")
    return [Source(p.stem, str(p), partial(reader, p, inputs)) for p, reader in readers.items()]


def _reader(path: Path) -> Callable[[Path, Sequence[str]], Arrays] | None:
    if path.is_dir():
        return _read_onnx_folder if ONNX_FOLDER.fullmatch(path.name) else None
    return {".npz": _read_named, ".npy": _read_npy}.get(path.suffix.lower()) if path.is_file() else None


def _natural_order(path: Path) -> list[str | int]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", path.name))]


def _read_named(path: Path, inputs: Sequence[str]) -> Arrays:
    arrays = read_npz(path)
    return {inputs[0]: arrays["arr_0"]} if list(arrays) == ["arr_0"] and len(inputs) == 1 else arrays


def _read_npy(path: Path, inputs: Sequence[str]) -> Arrays:
    return _by_position([_read_array(path.open("rb"), path.stat().st_size)], inputs)


def _read_onnx_folder(path: Path, inputs: Sequence[str]) -> Arrays:
    files = sorted(path.glob("input_*.pb"), key=_natural_order)
    _check_size(sum(file.stat().st_size for file in files))
    tensors = [onnx.load_tensor(file) for file in files]
    if any(tensor.data_location == onnx.TensorProto.EXTERNAL for tensor in tensors):
        raise DeploykitError("a tensor keeps its values in another file. Save them inside it.")
    arrays = [onnx.numpy_helper.to_array(tensor) for tensor in tensors]
    named = {tensor.name: array for tensor, array in zip(tensors, arrays, strict=True)}
    return named if named.keys() >= set(inputs) else _by_position(arrays, inputs)


def _read_array(file: IO[bytes], stored: int) -> np.ndarray:
    """The header is checked first, because numpy allocates whatever it claims."""
    with file:
        form = np.lib.format
        header = form.read_array_header_1_0 if form.read_magic(file) == (1, 0) else form.read_array_header_2_0
        shape, _, dtype = header(file)
        if dtype.hasobject:
            raise DeploykitError("it holds a pickle, which could run code. Save plain numeric arrays.")
        _check_size(claimed := math.prod(shape) * dtype.itemsize)
        if claimed > stored:
            raise EOFError("it is cut short")
        file.seek(0)
        return form.read_array(file, allow_pickle=False)


def _check_size(count: int) -> None:
    if count > MAX_SAMPLE_BYTES:
        raise DeploykitError(f"it holds {count:,} bytes, over the limit of {MAX_SAMPLE_BYTES:,}. Split it.")


def _in_memory(data: Iterable[Any], inputs: Sequence[str]) -> list[Source]:
    items = [data] if isinstance(data, Mapping) else data
    # An iterator can be read only once, and may be larger than memory.
    spool = None if isinstance(items, Sequence) else _Spool()
    sources = []
    for index, item in enumerate(items):
        if index == MAX_SAMPLES:
            raise DeploykitError(f"the data has over {MAX_SAMPLES:,} samples. Give fewer.")
        source = Source(f"{index:03}", f"sample {index}", partial(_converted, item, inputs))
        sources.append(spool.keep(source) if spool else source)
    return sources


class _Spool:
    """A temporary folder that lasts as long as any sample in it."""

    def __init__(self) -> None:
        self.folder = Path(mkdtemp(prefix="deploykit-"))
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)

    def keep(self, source: Source) -> Source:
        save_arrays(self.folder / source.name, source.read())
        return Source(source.name, source.place, partial(self._read, source.name))

    def _read(self, name: str) -> Arrays:
        return read_npz(self.folder / name)


def _converted(item: Any, inputs: Sequence[str]) -> Arrays:
    if isinstance(item, Mapping):
        return {name: _array(value) for name, value in item.items()}
    several = isinstance(item, tuple | list) and any(hasattr(value, "shape") for value in item)
    return _by_position([_array(value) for value in (item if several else [item])], inputs)


def _array(value: Any) -> np.ndarray:
    array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    if array.dtype.hasobject:
        raise DeploykitError(f"a {type(value).__name__} is not an array, a tensor or a dict of them.")
    return array


def _by_position(arrays: list[np.ndarray], inputs: Sequence[str]) -> Arrays:
    if len(arrays) != len(inputs):
        raise DeploykitError(
            f"it holds {len(arrays)} unnamed array(s), but the model's inputs are {list(inputs)}. "
            "Name the arrays, in an .npz file or a dict."
        )
    return dict(zip(inputs, arrays, strict=True))
