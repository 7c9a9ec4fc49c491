"""The recipe's `text` and `columns`: how texts and tables become a model's inputs, and what its classes are called."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from deploykit.errors import DeploykitError, located, suggestion
from deploykit.frontends.interface import check_names
from deploykit.graph.build import constant_of
from deploykit.graph.edit import attribute, operands, operator
from deploykit.graph.elements import uses_of_elements
from deploykit.graph.interface import model_interface
from deploykit.graph.metadata import Metadata
from deploykit.recipe import Recipe
from deploykit.recipe.decoding import Decode, future_input
from deploykit.recipe.text import TextKeys, TokenList
from deploykit.samples import Interface, Tensor
from deploykit.samples.rows import RowLayout, column_layouts
from deploykit.samples.text import Text, TextRules, Tokenizer
from deploykit.samples.text_files import Tokens, read_tokens
from deploykit.support.units import shape_text

_PADS = ("<pad>", "[pad]")


def declare_raw_samples(model: ir.Model, recipe: Recipe, scores: Sequence[Tensor]) -> None:
    """`scores` are the outputs before any decoding. One of them has a score for each label."""
    interface = with_raw_samples(model_interface(model), recipe)
    if recipe.text and recipe.text.labels is not None:
        _check_label_count(interface.text.labels, scores)
    if tokenizer := interface.text.tokenizer:
        _check_embeddings(tokenizer, model)
    columns = dict(interface.columns) or None
    text = None if interface.text == Text() else interface.text
    Metadata.update(model, text=text, columns=columns)


def with_raw_samples(model: Interface, recipe: Recipe) -> Interface:
    """What the recipe does not state stays as it is."""
    if keys := recipe.text:
        tokenizer = _tokenizer(keys, model) if keys.encodes else model.text.tokenizer
        labels = model.text.labels if keys.labels is None else _labels(keys.labels)
        model = replace(model, text=Text(tokenizer=tokenizer, labels=labels))
    if not recipe.columns:
        return model
    tokenizer = model.text.tokenizer
    first = tokenizer.input if tokenizer else (recipe.decode and recipe.decode.history) or model.inputs[0].name
    columns = recipe.columns if isinstance(recipe.columns, dict) else {first: recipe.columns}
    if recipe.decode and recipe.decode.covariates:
        columns = _with_future(columns, recipe.decode, model)
    model = replace(model, columns={_input(model, key, "columns").name: tuple(each) for key, each in columns.items()})
    if not tokenizer:
        column_layouts(model)
    elif list(columns) != [first] or len(columns[first]) > 1:
        raise DeploykitError("with `text`, `columns` names one column: that of the texts.")
    return model


def _with_future(columns: dict[str, list[str]], decode: Decode, model: Interface) -> dict[str, list[str]]:
    """A forecast's covariates go on in the same columns."""
    inputs = {tensor.name for tensor in model.inputs}
    future = {future_input(name): names for name, names in columns.items() if name in decode.covariates}
    history = dict(enumerate(columns.get(decode.history, ())))
    if known := [history[each] for each in decode.covariates if isinstance(each, int) and each in history]:
        future[future_input(decode.history)] = known
    return future | {name: names for name, names in columns.items() if name in inputs or name not in decode.covariates}


def guessed_input(recipe: Recipe, name: str) -> Tensor:
    """For a source that declares none, the form in which a sound, a text or a table is its example."""
    columns = recipe.columns.get(name) if isinstance(recipe.columns, dict) else recipe.columns
    dtype, features = "float32", [len(columns)] if columns else []
    if (keys := recipe.text) and keys.encodes:
        dtype, features = "int64", [len(keys.hashes)] if keys.hashes[1:] else []
    shape = [1] if keys and name == keys.lengths else [1, (keys and keys.length) or "T", *features]
    return Tensor(name, recipe.dtype.get(name, dtype), tuple(recipe.shape.get(name, shape)))


def _input(model: Interface, name: str, key: str) -> Tensor:
    inputs = {tensor.name: tensor for tensor in model.inputs}
    check_names(key, [name], inputs, "input")
    return inputs[name]


def _tokenizer(keys: TextKeys, model: Interface) -> Tokenizer:
    vocabulary = {} if keys.vocabulary is None else _vocabulary(keys.vocabulary, keys.split)
    marks = {key: _id(key, getattr(keys, key), vocabulary) for key in ("unknown", "start", "end", "pad")}
    others = [tensor for tensor in model.inputs if tensor.name != keys.lengths] or model.inputs
    likeliest = min(others, key=lambda tensor: ("int" not in tensor.dtype, not tensor.shape))
    tensor = _input(model, keys.input, "[text] input") if keys.input else likeliest
    width = len(keys.hashes)
    layout = RowLayout.of(tensor, width, model.stream)
    if not layout or (width > 1 and layout.features != len(tensor.shape) - 1) or tensor.dtype in ("bool", "float16"):
        raise DeploykitError(
            f"[text] gives {width} id(s) for each token, which do not fit the input {tensor.name!r}, {tensor.dtype} "
            f"{shape_text(tensor.shape)}. Name the input of ids with `input`."
        )
    _check_range(max([*vocabulary.values(), *filter(None, marks.values()), (keys.buckets or 1) - 1]), tensor)

    length = layout.length if layout.time is not None and isinstance(layout.length, int) else keys.length
    if keys.length not in (None, length):
        raise DeploykitError(f"[text] length is {keys.length}, but {tensor.name!r} takes {length} tokens. Remove it.")
    if length:
        marks["pad"] = _pad(marks["pad"], vocabulary, length)
        if keys.lengths:
            raise DeploykitError(f"[text] lengths is for an input of any length, and every text is padded to {length}.")
        if length <= sum(marks[key] is not None for key in ("start", "end")):
            raise DeploykitError(f"[text] start and end leave no room for a text in {length} token(s).")
    shape = [-1 if axis == layout.time else dim if isinstance(dim, int) else 1 for axis, dim in enumerate(tensor.shape)]
    lengths = _input(model, keys.lengths, "[text] lengths").shape if keys.lengths else ()
    rules: dict[str, Any] = keys.model_dump(include=set(TextRules.model_fields)) | marks | {"length": length}
    return Tokenizer(
        **rules,
        input=tensor.name,
        shape=(-1, *shape) if layout.time is None else tuple(shape),
        lengths_shape=(1,) * len(lengths),
        vocabulary=vocabulary,
    )


def _check_range(largest: int, tensor: Tensor) -> None:
    if "int" in tensor.dtype and largest > np.iinfo(tensor.dtype).max:
        raise DeploykitError(f"[text] has ids up to {largest}, which {tensor.name!r} cannot hold in {tensor.dtype}.")


def _check_embeddings(tokenizer: Tokenizer, model: ir.Model) -> None:
    """The samples may lack every word that the model has no row for."""
    ids = next(value for value in model.graph.inputs if value.name == tokenizer.input)
    rows = min(_embedding_rows(ids), default=math.inf)
    for token, index in tokenizer.vocabulary.items():
        if index >= rows:
            raise DeploykitError(
                f"[text] vocabulary: {token!r} has the id {index}, but the model's embedding has only {rows} rows. "
                "Give the vocabulary as it was cut for training, so that rarer tokens are `unknown`."
            )


def _embedding_rows(ids: ir.Value) -> Iterator[int]:
    for node, slot in uses_of_elements(ids, alone=True):
        if operator(node) == "Gather" and slot == 1 and (table := constant_of(operands(node)[0])) is not None:
            yield table.shape[attribute(node, "axis", 0)]


def _read(key: str, given: TokenList) -> Tokens:
    with located(f"[text] {key}"):
        return read_tokens(given)


def _vocabulary(given: TokenList, split: str) -> dict[str, int]:
    vocabulary: dict[str, int] = {}
    for token, index in _read("vocabulary", given):
        if vocabulary.setdefault(token, index) != index and token:
            raise DeploykitError(
                f"[text] vocabulary: {token!r} has the ids {vocabulary[token]} and {index}. Keep the one that the "
                "model was trained with, in a JSON map of tokens to ids."
            )
    fitting = [x for x in vocabulary if (len(x) == 1 if split == "characters" else x and not {" ", "\t"} & set(x))]
    if len(fitting) < len(vocabulary) // 4 or not fitting:
        raise DeploykitError(
            f'[text] vocabulary: split = "{split}" never gives most of its tokens, such as {list(vocabulary)[-1]!r}. '
            "Change `split`, or give the tokens alone, a line each."
        )
    return vocabulary


def _id(key: str, mark: int | str | None, vocabulary: dict[str, int]) -> int | None:
    if isinstance(mark, str) and mark not in vocabulary:
        near = suggestion(mark, list(vocabulary)[:5] + list(vocabulary)[5:][-5:]) if vocabulary else "Give its id."
        raise DeploykitError(f"[text] {key} is {mark!r}, which is not in the vocabulary. {near}")
    return vocabulary[mark] if isinstance(mark, str) else mark


def _pad(stated: int | None, vocabulary: dict[str, int], length: int) -> int:
    named = (index for token, index in vocabulary.items() if token.lower() in _PADS)
    if (pad := next(named, None) if stated is None else stated) is None:
        raise DeploykitError(f"the model takes {length} tokens. Say what fills a shorter text, as in [text] pad = 0.")
    return pad


def _labels(given: TokenList) -> tuple[str, ...]:
    """An id that has no label gets an empty one. C ends a text at a NUL."""
    by_id: dict[int, str] = {}
    for label, index in _read("labels", given):
        if by_id.setdefault(index, label) != label:
            raise DeploykitError(f"[text] labels: {by_id[index]!r} and {label!r} both have the id {index}. Keep one.")
    return tuple(by_id.get(index, "").partition("\0")[0] for index in range(max(by_id) + 1))


def _check_label_count(labels: Sequence[str], outputs: Sequence[Tensor]) -> None:
    """A list that lacks a blank, or has a title, would give every class its neighbour's label."""
    if any("float" not in tensor.dtype for tensor in outputs):  # nothing tells how many classes an index has
        return
    sizes = {dim for tensor in outputs for dim in tensor.shape if isinstance(dim, int)}
    # Kaldi's tokens.txt ends with #0, #1 and so on, which are no classes.
    symbols = sum(label.startswith("#") and label[1:].isdigit() for label in labels)
    if sizes <= {1} or sizes & {len(labels), len(labels) - symbols}:
        return
    if len(labels) == 2 and any(tensor.shape[-1:] in ((), (1,)) for tensor in outputs):
        return
    nearest = min(sizes - {1}, key=lambda size: abs(size - len(labels)))
    raise DeploykitError(
        f"[text] has {len(labels)} labels, and the model scores {nearest} classes. Give one for each class, a blank "
        "and other marks included, and nothing else."
    )
