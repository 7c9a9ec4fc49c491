"""A fitted scikit-learn transformer, or its inverse, as a source that acts on the last axis."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from deploykit.errors import DeploykitError, stage
from deploykit.frontends.source import Source
from deploykit.frontends.stages.saved_transformers import load_transformer
from deploykit.frontends.stages.stage import describe
from deploykit.frontends.stages.transformer_graphs import keeps_columns_apart, transformed
from deploykit.graph.build import Builder, make_names_unique, new_model
from deploykit.graph.facts import Facts, fixed
from deploykit.graph.shapes import DeclaredDim, dims, with_inferred_shapes
from deploykit.recipe import Recipe, split_source
from deploykit.recipe.stages import TRANSFORMER_SUFFIXES
from deploykit.samples import Arrays

_METHODS = ("transform", "inverse_transform")
_OPSET = 18


@dataclass(frozen=True)
class Transformer:
    estimator: Any
    method: str
    only: tuple[int, ...] = ()  # the columns that it is given, if not all. It must treat each on its own

    @classmethod
    def find(cls, given: Any) -> Self | None:
        """The transformer that a stage's `model` is, if it is one: a file, an estimator, or a method of one."""
        if isinstance(given, str):
            path, names = split_source(given)
            if path.suffix.lower() not in TRANSFORMER_SUFFIXES:
                return None
            estimator, method = load_transformer(Path(path)), ".".join(names) or _METHODS[0]
        else:
            estimator = getattr(given, "__self__", given)
            method = _METHODS[0] if estimator is given else given.__name__
            if not hasattr(estimator, "__sklearn_tags__") and not hasattr(estimator, "fit_transform"):
                return None
        if method not in _METHODS or not hasattr(estimator, method):
            raise DeploykitError(
                f"{type(estimator).__name__}.{method} is no stage. Give a fitted transformer, or its inverse_transform."
            )
        return cls(estimator, method)

    @cached_property
    def widths(self) -> tuple[int, int]:
        """The columns that it takes and gives."""
        if self.only:
            return len(self.only), len(self.only)
        columns, model = getattr(self.estimator, "n_features_in_", 1), new_model("widths", _OPSET)
        b = Builder(model.graph)
        with stage("converting the transformer, which must be fitted"):
            result = transformed(b, self.estimator, b.input("rows", np.float32, [1, columns]))
            made = fixed(Facts(model).shape(result)[1])
        return (columns, made) if self.method == _METHODS[0] else (made, columns)

    @property
    def takes_any_width(self) -> bool:
        """One that was fitted on a single column acts on each number, as on the steps of a forecast."""
        return not self.only and self.widths == (1, 1)

    def on_columns(self, columns: Sequence[int]) -> Self | None:
        """None if it mixes columns."""
        if self.takes_any_width:
            return self
        return replace(self, only=tuple(columns)) if keeps_columns_apart(self.estimator) else None

    def check_order(self, columns: Sequence[str]) -> None:
        """`columns` are those of the samples. Names that it was not fitted with say nothing."""
        fitted = [str(name) for name in getattr(self.estimator, "feature_names_in_", ())]
        ours, theirs = ([name.strip().casefold() for name in names] for names in (fitted, columns))
        if self.method == _METHODS[0] and any(name in ours and ours.index(name) != n for n, name in enumerate(theirs)):
            raise DeploykitError(
                f"it was fitted on the columns {fitted}, and `columns` has {list(columns)}. Use its order."
            )

    @property
    def _filling(self) -> np.ndarray:
        """For each of its columns, a place among those that it is given. The others' results are dropped."""
        places = np.zeros(self.estimator.n_features_in_, np.int64)
        places[list(self.only)] = range(len(self.only))
        return places

    def __call__(self, array: np.ndarray) -> np.ndarray:
        rows = array.astype(np.float64).reshape(-1, 1 if self.takes_any_width else array.shape[-1])
        rows = self._of_rows(rows[:, self._filling])[:, self.only] if self.only else self._of_rows(rows)
        return rows.reshape(array.shape if self.takes_any_width else (*array.shape[:-1], -1)).astype(np.float32)

    def ahead_of(self, taker: ir.Value, seen: np.ndarray) -> Source:
        """It has the name of the input that it feeds. Its inverse, if it has one, makes an example of `seen`."""
        example = {}
        with suppress(AttributeError, ValueError):
            raw = replace(self, method=_METHODS[self.method == _METHODS[0]])(seen)
            example = {str(taker.name): raw} if np.isfinite(raw).all() else {}
        shape = dims(taker) if self.takes_any_width else self._resized(taker, *self.widths[::-1], "gives")
        return self._source(str(taker.name), f"{taker.name}/transformed", shape, example)

    def behind(self, giver: ir.Value, seen: np.ndarray) -> Source:
        """Its result has the name of the output that feeds it."""
        takes = self.widths[0]
        shape = dims(giver) if self.takes_any_width else self._resized(giver, takes, takes, "takes")
        return self._source(name := f"{giver.name}/given", str(giver.name), shape, {name: seen})

    def _resized(self, neighbour: ir.Value, width: int, new: int, verb: str) -> list[DeclaredDim]:
        *outer, last = dims(neighbour) or [1]
        if isinstance(last, int) and last != width:
            raise DeploykitError(
                f"it {verb} {width} columns, but {neighbour.name!r} is {describe(neighbour)}, and a transformer acts "
                "on the last axis. Fit one on just those columns. One fitted on a single column takes any shape."
            )
        return [*outer, new]

    def _source(self, name: str, result: str, shape: list[DeclaredDim], example: Arrays) -> Source:
        model = new_model(type(self.estimator).__name__, _OPSET)
        b = Builder(model.graph)
        x = b.input(name, np.float32, [dim or f"size_{axis}" for axis, dim in enumerate(shape)])
        b.prefix = f"{model.graph.name}/"
        y = b.Unsqueeze(x, [-1]) if self.takes_any_width else x
        y = b.Gather(y, self._filling, axis=-1) if self.only else y
        y = transformed(b, self.estimator, y, inverse=self.method != _METHODS[0])
        y = b.Gather(y, self.only, axis=-1) if self.only else y
        y = b.Squeeze(y, [-1]) if self.takes_any_width else b.Identity(y)
        y.name, y.dtype = result, ir.DataType.FLOAT
        make_names_unique(b.finish(y))

        def run(feeds: Arrays) -> Arrays:
            return {result: self(feeds[name])}

        return Source(
            with_inferred_shapes(model), Recipe(model=str(model.graph.name)), run, example, lambda name: None, []
        )

    def _of_rows(self, rows: Any) -> np.ndarray:
        names = getattr(self.estimator, "feature_names_in_", None)
        if names is not None and self.method == _METHODS[0] and find_spec("pandas"):
            import pandas as pd

            rows = pd.DataFrame(rows, columns=names)
        with warnings.catch_warnings(action="ignore"):  # of names that an array lacks, and of made-up values
            result = getattr(self.estimator, self.method)(rows)
        return np.asarray(result.toarray() if hasattr(result, "toarray") else result)
