"""Open each of a recipe's models, the one in the middle included, with what the stages before it give."""

from collections.abc import Container, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any, Self

from deploykit.errors import DeploykitError, suggestion
from deploykit.frontends.file_types import is_pytorch
from deploykit.frontends.opening import Opener
from deploykit.frontends.source import Source, read_example, without
from deploykit.frontends.stages.stage import Stage
from deploykit.graph.shapes import dims
from deploykit.recipe import Recipe
from deploykit.recipe.schema import Data, Shape, validated
from deploykit.recipe.stages import WindowKeys

_TABLES = ("shape", "dtype", "fix", "state", "initial")
_KEYS = ("model", "weights", "weights_key", "args", "outputs", *_TABLES)
TIME, FRAMES = "T", "frames"


@dataclass
class Link:
    """A model that is yet to be opened."""

    recipe: Recipe
    opener: Opener
    own: Recipe | None = None  # a stage's own keys. The model's are the whole recipe

    @property
    def takes(self) -> list[str]:
        """Its inputs for data, as far as they are known."""
        return [name for name in self.opener.inputs if name not in self.recipe.state and name not in self.recipe.fix]

    def with_window(self, window: WindowKeys) -> Self:
        """[shape] may give the input as the library takes it, with a name where the model has the window's size."""
        name, axis = window.input or next(iter(self.takes), ""), window.time_axis
        shape = list(self.recipe.shape.get(name, ()))
        declared = [
            dim for dim in self.opener.inputs.get(name, ())[axis : axis + 1] if isinstance(dim, int) and dim > 0
        ]
        if axis >= len(shape) or isinstance(shape[axis], int) or not (size := next(iter(declared), window.size)):
            return self
        shape[axis] = size
        return replace(self, recipe=self.recipe.model_copy(update={"shape": self.recipe.shape | {name: shape}}))

    def apart_from_samples(self, raw_width: int, width: int) -> Self:
        """It takes a window of them, or other columns. [shape] may give its input with the columns of either."""
        shapes = dict(self.recipe.shape)
        for name in [name for name in self.takes[:1] if shapes.get(name, [])[-1:] == [raw_width]]:
            shapes[name] = [*shapes[name][:-1], width]
        return replace(self, recipe=_data_free(self.recipe).model_copy(update={"shape": shapes}))

    def first(self, example: Any, template: Mapping[str, Shape]) -> Source:
        """As the one that reads the samples. A function with no [shape] of its own takes one of `template`."""
        recipe = self.recipe
        if template and example is None and self.opener.is_pytorch and self.takes and self.takes[0] not in recipe.shape:
            recipe = recipe.model_copy(update={"shape": self._borrowed(template) | recipe.shape})
        return self.opener.model(recipe, example)

    def after(self, before: Stage, is_streamed: bool) -> Source:
        """PyTorch code is captured at the shapes that it is given, unless [shape] has them. A file has its own."""
        # Many inputs are called `x`. A shared line of that name is about the library's, or else the model's.
        recipe, given = without(_data_free(self.recipe), self.takes[:1] if self.own else [before.input]), before.values
        if self.own:
            recipe = recipe.model_copy(update={key: getattr(recipe, key) | getattr(self.own, key) for key in _TABLES})
        if not self.opener.is_pytorch:
            return self.opener.model(recipe)
        takes = [name for name in self.takes if name == self.takes[0] or name in given]
        links = {name: before.output if name == takes[0] else name for name in takes}
        shapes = {name: _named(dims(given[other])) for name, other in links.items()} | recipe.shape
        example = {name: x for name, other in links.items() if (x := before.seen[other]).ndim == len(shapes[name])}
        if is_streamed and recipe.stream not in (sizes := shapes[takes[0]] if takes else []):
            recipe = recipe.model_copy(update={"stream": FRAMES if FRAMES in sizes else TIME})
        return self.opener.model(recipe.model_copy(update={"shape": shapes}), example)

    def _borrowed(self, template: Mapping[str, Shape]) -> dict[str, Shape]:
        """The dynamic dimensions of the model's input, and the example's other sizes."""
        name, shape = self.takes[0], next(iter(template.values()))
        with suppress(DeploykitError, KeyError):
            seen = read_example(self.recipe.model_copy(update={"shape": {name: shape}}), [name])[name].shape
            if len(seen) != len(shape):
                return {}
            shape = [dim if isinstance(dim, str) else size for dim, size in zip(shape, seen, strict=True)]
        return {name: shape}


def stage_link(keys: Mapping[str, Any], whole: Recipe, stack: ExitStack) -> Link:
    """It has its own keys, and the lines of the recipe's tables that name its inputs."""
    for key in keys.keys() - set(_KEYS):
        raise DeploykitError(f"{key} is no key of a stage. {suggestion(key, _KEYS)}")
    live = None if isinstance(keys["model"], str) else keys["model"]
    stated = validated({**keys, "model": label_of(keys["model"])})
    own = whole.model_copy(update={key: getattr(stated, key) for key in (*_KEYS, "decode")})
    if (live is not None or is_pytorch(own.model)) and find_spec("torch"):
        from deploykit.frontends.pytorch.functions import as_module

        live = as_module(own, live, stack)
    opener = stack.enter_context(Opener(own, live))
    lines = {key: _only(getattr(whole, key), opener.inputs) | getattr(own, key) for key in _TABLES}
    return Link(own.model_copy(update=lines), opener, stated)


def without_inputs_of(link: Link, others: Sequence[Link]) -> Link:
    """What the tables say of an input that only another stage has is not for the model."""
    if not others:
        return link
    theirs = {name for other in others for name in other.opener.inputs} - link.opener.inputs.keys()
    tables = {key: _only(table := getattr(link.recipe, key), table.keys() - theirs) for key in _TABLES}
    return replace(link, recipe=link.recipe.model_copy(update=tables))


def _data_free(recipe: Recipe) -> Recipe:
    """For a stage that does not take the samples as they are."""
    return recipe.model_copy(update={"data": Data(), "example": None})


def label_of(model: Any) -> str:
    if isinstance(model, str):
        return model
    owner = getattr(model, "__self__", None)
    return getattr(model, "__name__", type(model).__name__) if owner is None else type(owner).__name__


def _only(table: Mapping[str, Any], names: Container[str]) -> dict[str, Any]:
    return {name: value for name, value in table.items() if name in names}


def _named(shape: Sequence[int | str | None]) -> Shape:
    """The first size that follows from the input's is the frames."""
    return [dim or (f"{FRAMES}_{axis}" if None in shape[:axis] else FRAMES) for axis, dim in enumerate(shape)]
