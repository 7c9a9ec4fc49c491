"""Every form of DATA, as a list of samples that are read only on demand."""

import math
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx

from deploykit.errors import DeploykitError
from deploykit.samples import audio, torch_files
from deploykit.samples.interface import Arrays, Interface
from deploykit.samples.items import arrays_of, items_of, named, unnamed_arrays
from deploykit.samples.layout import SampleLayout, is_our_sample
from deploykit.samples.results import PREFIX, RecordedResults
from deploykit.samples.sample_source import SampleSource, check_size
from deploykit.samples.tables_and_texts import as_inputs, tables_or_lines
from deploykit.support.files import atomic_files
from deploykit.support.spool import Spool

Data = str | Path | Iterable[Any]
MAX_SAMPLES = 1_000_000
NO_SAMPLES = "there are no samples in the data. A generator can be read only once."
ONNX_FOLDER = re.compile(r"test_data_set_\d+")


def find_sources(data: Data, inputs: Sequence[str], model: Interface | None = None) -> list[SampleSource]:
    """Sounds, tables and texts count only for a `model` that says how to read them."""
    sources = _on_disk(Path(data), inputs, model) if isinstance(data, str | Path) else _in_memory(data, inputs)
    if not sources:
        raise DeploykitError(NO_SAMPLES)
    return [piece for source in sources for piece in as_inputs(source, model)] if model else sources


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


def saving_samples(folder: str | Path) -> AbstractContextManager[Path]:
    """Give an empty folder, whose files then take the place of the samples that deploykit wrote to `folder` before."""
    for path in Path(folder).glob("[!.]*") if Path(folder).is_dir() else ():
        if _reader(path) and not is_our_sample(path):
            raise DeploykitError(
                f"{folder} holds samples that deploykit did not make, such as {path.name}, and the new ones would be "
                "mixed with them. Choose another folder, or move them."
            )
    return atomic_files(folder, is_our_sample)


def read_npz(path: Path, results: bool = False) -> Arrays:
    """A sample's own arrays, or else the `results` that were recorded with it."""
    with zipfile.ZipFile(path) as archive:
        members = {m.filename.removesuffix(".npy"): m for m in archive.infolist() if m.filename.endswith(".npy")}
        if archive.comment:
            members = {
                name.removeprefix(PREFIX): m for name, m in members.items() if name.startswith(PREFIX) == results
            }
        check_size(sum(member.file_size for member in members.values()))
        return {name: _read_array(archive.open(member), member.file_size) for name, member in members.items()}


def _on_disk(path: Path, inputs: Sequence[str], model: Interface | None) -> list[SampleSource]:
    if not path.exists():
        raise DeploykitError(f"{path} does not exist. Give a folder with one .npz file per sample.")
    paths = [path] if path.is_file() or _reader(path) else [p for p in path.iterdir() if not p.name.startswith(".")]
    paths.sort(key=_natural_order)
    readers = {p: reader for p in paths if (reader := _reader(p))}
    if len(inputs) > 1 and set(readers.values()) != {_read_npy}:
        readers = {p: reader for p, reader in readers.items() if reader is not _read_npy}
    sounds = [p for p in paths if p.suffix.lower() in audio.SUFFIXES and p.is_file()]
    if model and model.sample_rate:
        readers |= dict.fromkeys(sounds, lambda file, _: audio.read_audio(file, model))
    if not readers and (saved := [p for p in paths if p.suffix.lower() in torch_files.SUFFIXES and p.is_file()]):
        # Beside other samples, such a file is more likely the model's weights.
        return [source for p in saved for source in _in_torch_file(p, inputs)]
    if not readers and model and (found := tables_or_lines(paths, path, model)):
        return found
    if sounds and not readers:
        raise DeploykitError(
            f"{path} holds sound, but the model has no sample rate. If its input is a waveform, add "
            "`sample_rate = 16000`, or whatever it was trained at, to the recipe and export again."
        )
    if not readers:
        raise DeploykitError(
            f"{path} holds no samples. Give .npz, .npy, .pt or .csv files, or test_data_set_N folders."
        )
    name, count = Counter(p.stem for p in readers).most_common(1)[0]
    if count > 1:
        raise DeploykitError(f"{path} holds {count} samples named {name!r}. Rename or remove one.")
    sources = [SampleSource(p.stem, str(p), partial(reader, p, inputs)) for p, reader in readers.items()]
    if path.is_file() and path.suffix.lower() in (".npy", ".npz") and not SampleLayout.of_file(path):
        return [replace(sources[0], layout=SampleLayout.of(stacked=True))]
    return list(map(_with_layout, sources, readers))


def _with_layout(source: SampleSource, path: Path) -> SampleSource:
    if path.suffix != ".npz" or (layout := SampleLayout.of_file(path)) is None:
        return source
    results = replace(source, reader=partial(read_npz, path, results=True))
    recorded = RecordedResults(results.read, layout) if layout.has_results else None
    return replace(source, layout=layout, recorded=recorded)


def _in_torch_file(path: Path, inputs: Sequence[str]) -> list[SampleSource]:
    """It holds one sample, one batch, or a list of either."""
    read = partial(torch_files.read_tensors, path)
    whole = SampleSource(path.stem, str(path), read)
    if _is_a_list_of_items(saved := whole.read(), inputs):
        sources = _in_memory(iter(saved), inputs)
        return [replace(each, name=f"{path.stem}_{each.name}", place=f"{path}, {each.place}") for each in sources]
    return [replace(whole, reader=lambda: _converted(read(), inputs), layout=SampleLayout.of())]


def _is_a_list_of_items(saved: Any, inputs: Sequence[str]) -> bool:
    """Unlike `[x, label]`, as a DataLoader gives it, or a list of the model's inputs."""
    if not isinstance(saved, list):
        return False
    kinds = {(x.dtype, x.ndim) if isinstance(x, np.ndarray) else type(x) for x in saved}
    return len(kinds) == 1 and not (len(saved) == len(inputs) and isinstance(saved[0], np.ndarray))


def _reader(path: Path) -> Callable[[Path, Sequence[str]], Arrays] | None:
    if path.is_dir():
        return _read_onnx_folder if ONNX_FOLDER.fullmatch(path.name) else None
    return {".npz": _read_named, ".npy": _read_npy}.get(path.suffix.lower()) if path.is_file() else None


def _natural_order(path: Path) -> list[str | int]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", path.name))]


def _read_named(path: Path, inputs: Sequence[str]) -> Arrays:
    return named(read_npz(path), inputs)


def _read_npy(path: Path, inputs: Sequence[str]) -> Arrays:
    return _by_position([_read_array(path.open("rb"), path.stat().st_size)], inputs)


def _read_onnx_folder(path: Path, inputs: Sequence[str]) -> Arrays:
    files = sorted(path.glob("input_*.pb"), key=_natural_order)
    check_size(sum(file.stat().st_size for file in files))
    tensors = [onnx.load_tensor(file) for file in files]
    if any(tensor.data_location == onnx.TensorProto.EXTERNAL for tensor in tensors):
        raise DeploykitError("a tensor keeps its values in another file. Save them inside it.")
    arrays = [onnx.numpy_helper.to_array(tensor) for tensor in tensors]
    by_name = {tensor.name: array for tensor, array in zip(tensors, arrays, strict=True)}
    return by_name if by_name.keys() >= set(inputs) else _by_position(arrays, inputs)


def _read_array(file: IO[bytes], stored: int) -> np.ndarray:
    """The header is checked first, because numpy allocates whatever it claims."""
    with file:
        form = np.lib.format
        header = form.read_array_header_1_0 if form.read_magic(file) == (1, 0) else form.read_array_header_2_0
        shape, _, dtype = header(file)
        if dtype.hasobject:
            raise DeploykitError("it holds a pickle, which could run code. Save plain numeric arrays.")
        check_size(claimed := math.prod(shape) * dtype.itemsize)
        if claimed > stored:
            raise EOFError("it is cut short")
        file.seek(0)
        return form.read_array(file, allow_pickle=False)


def _in_memory(data: Iterable[Any], inputs: Sequence[str]) -> list[SampleSource]:
    sources = _item_sources(data, partial(_converted, inputs=inputs))
    if isinstance(data, Sequence | Mapping | np.ndarray):
        return list(sources)
    # An iterator can be read only once, and may be larger than memory.
    spool, kept = Spool[Arrays](), []
    for index, source in enumerate(sources):
        spool.append(source.read())
        kept.append(replace(source, reader=partial(spool.__getitem__, index)))
    return kept


def _item_sources(data: Iterable[Any], convert: Callable[[Any], Arrays]) -> Iterator[SampleSource]:
    for index, (item, layout) in enumerate(items_of(data)):
        kind = "table" if layout.table else "batch" if layout.batch_axes else "sample"
        if index == MAX_SAMPLES:
            raise DeploykitError(f"the data has over {MAX_SAMPLES:,} samples. Give fewer.")
        place = "the data" if layout.stacked else f"{kind} {index}"
        yield SampleSource(f"{index:03}", place, partial(convert, item), layout)


def save_data(data: Iterable[Any], folder: Path, every: int = 1) -> None:
    """Write data from Python so that the folder gives the same samples, whatever the model's inputs are called."""
    for source in islice(_item_sources(data, arrays_of), 0, None, every):
        assert source.layout is not None
        save_arrays(folder / f"{source.name}.npz", source.read(), source.layout.comment())
    if not any(folder.iterdir()):
        raise DeploykitError(NO_SAMPLES)


def _converted(item: Any, inputs: Sequence[str]) -> Arrays:
    return named(arrays_of(item), inputs)


def _by_position(arrays: list[np.ndarray], inputs: Sequence[str]) -> Arrays:
    if len(arrays) != len(inputs):
        raise unnamed_arrays(len(arrays), inputs)
    return dict(zip(inputs, arrays, strict=True))
