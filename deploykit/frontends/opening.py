"""Open a recipe's model and its decoding step, whichever framework made them."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from deploykit.errors import DeploykitError
from deploykit.frontends.file_types import is_keras, is_pytorch, refuse_convertible
from deploykit.frontends.keras_source import keras_source
from deploykit.frontends.onnx_source import onnx_source
from deploykit.frontends.probes import Probe
from deploykit.frontends.source import Source, without
from deploykit.graph.files import load_model
from deploykit.progress import working
from deploykit.recipe import Recipe, names_a_module, split_source


class Opener(ExitStack):
    """Its sources can run until it exits. A live `module` and `example` stand in for the recipe's."""

    def __init__(self, recipe: Recipe, module: Any = None, example: Any = None) -> None:
        super().__init__()
        self._recipe, self._module, self._example = recipe, module, example
        self._network: Any = None

    def model(self) -> Source:
        if self._module is None and not is_pytorch(self._recipe.model):
            return _open_onnx(self._recipe)
        if not find_spec("torch"):
            raise DeploykitError("this needs PyTorch. Run: pip install 'deploykit[torch]'")
        with working("Tracing"):
            from deploykit.frontends import pytorch

            self._network = self.enter_context(pytorch.opened(self._recipe, self._module))
            return pytorch.pytorch_source(self._network, self._recipe, self._example)

    def step(self, encoder: Source, encoded: Sequence[Probe]) -> Source:
        """The step's recipe is whatever the tables say of inputs that the encoder does not have."""
        decode, rest = self._recipe.decode, without(self._recipe, encoder.names)
        assert decode and decode.step
        shared = rest.model_dump(include={"simplify", "limit", "shape", "dtype", "fix"})
        recipe = Recipe(model=decode.step, **shared)
        if not decode.step.isidentifier() and not is_pytorch(decode.step):
            return _open_onnx(recipe)
        network = replace(self._network, method=self._step_method(decode.step), notes=[])
        with working("Tracing the step"):
            from deploykit.frontends import pytorch

            return pytorch.step_source(network, recipe, decode, encoded)

    def _step_method(self, step: str) -> str:
        if self._network is not None and step.isidentifier():
            return step
        (path, names), (model_path, model_names) = split_source(step), split_source(self._recipe.model)
        classes = int(path.suffix.lower() == ".py" or names_a_module(step))  # TorchScript has no class to name
        same_class = path.resolve() == model_path.resolve() and names[:classes] == model_names[:classes]
        if self._network is None or not (same_class and names[classes:]):
            raise DeploykitError(
                "a PyTorch step shares the encoder's weights, so it must be a method or a submodule of the same "
                "class, as in net.py:Net.step. Wrap both in one class, or export the step and give its ONNX file."
            )
        return ".".join(names[classes:])


@contextmanager
def naming(source: str) -> Iterator[None]:
    """Start a message with the file that it is about, unless it starts with a file already."""
    try:
        yield
    except DeploykitError as error:
        if str(error).startswith((source, os.sep)):
            raise
        raise type(error)(f"{source}: {error}") from error


def _open_onnx(recipe: Recipe) -> Source:
    if is_keras(recipe.model):
        return keras_source(recipe)
    refuse_convertible(Path(recipe.model))
    return onnx_source(load_model(recipe.model), recipe)
