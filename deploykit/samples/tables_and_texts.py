"""Samples that only the model's `columns` or its vocabulary turn into arrays."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from deploykit.errors import DeploykitError, located
from deploykit.samples import tables
from deploykit.samples.interface import Arrays, Interface
from deploykit.samples.items import arrays_of, text_of
from deploykit.samples.layout import SampleLayout
from deploykit.samples.rows import cut_table
from deploykit.samples.sample_source import SampleSource
from deploykit.samples.text import DISPLACED_TEXT, TEXT
from deploykit.samples.text_files import read_lines

_NO_VOCABULARY = "the model has no vocabulary. Give it one with `text` in the recipe, and export again."


def tables_or_lines(paths: list[Path], given: Path, model: Interface) -> list[SampleSource]:
    """Beside other samples, such files are more likely labels or notes. So is a .txt file beside a table."""
    files = [p for p in paths if p.is_file()]
    texts = [p for p in files if p.suffix.lower() == ".txt"]
    found = [p for p in files if p.suffix.lower() in tables.SUFFIXES]
    if model.text.tokenizer and not (found and (model.columns or not texts)):
        return [line for p in texts for line in _lines(p)]
    if texts == [given] and not model.columns:
        raise DeploykitError(f"{given} holds text, but {_NO_VOCABULARY} If it is a table, name its `columns`.")
    wanted = [name for names in model.columns.values() for name in names]
    return [
        SampleSource(p.stem, str(p), partial(tables.read_table, p, wanted), SampleLayout.of(table=True))
        for p in found or (texts if model.columns else [])
    ]


def as_inputs(source: SampleSource, model: Interface) -> list[SampleSource]:
    """A table is cut into samples, and a text is encoded. Any other sample stays as it is."""
    pieces = _cut(source, model) if source.layout and source.layout.table else [source]
    return [replace(piece, reader=partial(_encoded, piece.reader, model)) for piece in pieces]


def _cut(source: SampleSource, model: Interface) -> list[SampleSource]:
    table = source.read()
    with located(source.place):
        pieces = list(cut_table(table, model))
    places = [f"rows {rows.start + 1} to {rows.stop}" if rows[1:] else f"row {rows.stop}" for rows, _ in pieces]
    return _parts_of(source, zip(places, [read for _, read in pieces], strict=True))


def _lines(path: Path) -> list[SampleSource]:
    with located(path):
        lines = [(number, line) for number, line in enumerate(read_lines(path), 1) if line.strip()]
    whole = SampleSource(path.stem, str(path), dict)
    return _parts_of(whole, ((f"line {number}", partial(arrays_of, line)) for number, line in lines))


def _parts_of(
    whole: SampleSource, places_and_readers: Iterable[tuple[str, Callable[[], Arrays]]]
) -> list[SampleSource]:
    """Their names sort in their order."""
    parts = list(places_and_readers)
    digits = max(len(str(len(parts) - 1)), 3)
    return [
        SampleSource(f"{whole.name}_{index:0{digits}}", f"{whole.place}, {place}", read)
        for index, (place, read) in enumerate(parts)
    ]


def _encoded(read: Callable[[], Arrays], model: Interface) -> Arrays:
    """A sample's text stays in it, beside the inputs that it gives."""
    arrays, tokenizer = read(), model.text.tokenizer
    if (text := text_of(arrays)) is None:
        return arrays
    if not tokenizer:
        if list(arrays) == [TEXT]:
            raise DeploykitError(f"it is a text, but {_NO_VOCABULARY}")
        return arrays
    tensors = {tensor.name: tensor for tensor in model.inputs}
    is_one_call = model.stacks_calls and len(tokenizer.shape) == len(tensors[tokenizer.input].shape)
    inputs = {name: x.astype(tensors[name].dtype) for name, x in tokenizer.inputs(text).items()}
    ids = inputs[tokenizer.input]
    if (own := arrays.get(tokenizer.input, ids)).dtype.kind == "U":
        arrays = arrays | {DISPLACED_TEXT: own}
    elif not np.array_equal(own.ravel(), ids.ravel()):
        raise DeploykitError(
            f"its text gives the ids {ids.ravel().tolist()!s:.80}, but it holds {own.ravel().tolist()!s:.80}. "
            "Mend `text` in the recipe, so that the library encodes as training did."
        )
    return arrays | {name: x[None] if is_one_call else x for name, x in inputs.items()}
