"""Open a recipe's model and its decoder's parts, whichever framework made them."""

import os
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import Any

import onnx_ir as ir

from deploykit.errors import DeploykitError
from deploykit.frontends.file_types import is_keras, is_pytorch, is_tflite, refuse_convertible
from deploykit.frontends.keras_source import is_keras_model, keras_source
from deploykit.frontends.onnx_source import onnx_source
from deploykit.frontends.probes import Probe
from deploykit.frontends.source import Source, without
from deploykit.frontends.tflite import tflite_source
from deploykit.frontends.transducer import Part
from deploykit.graph.files import load_model
from deploykit.graph.shapes import dims
from deploykit.recipe import Recipe, names_a_module, split_source
from deploykit.support.extras import require_extra
from deploykit.support.progress import working


class Opener(ExitStack):
    """Its sources can run until it exits. A live `module` stands in for the recipe's."""

    def __init__(self, recipe: Recipe, module: Any = None) -> None:
        super().__init__()
        self._recipe, self._module = recipe, module
        self._network: Any = None

    @cached_property
    def inputs(self) -> dict[str, Sequence[int | str | None]]:
        """Before it is a source: an ONNX file's with their shapes, or a method's parameters. Other files tell none."""
        if self.is_pytorch:
            network = self._opened_network()
            from deploykit.frontends import pytorch

            return dict.fromkeys(pytorch.signature_of(network).parameters, ())
        return {str(value.name): dims(value) for value in self.onnx_file.graph.inputs} if self.onnx_file else {}

    @cached_property
    def onnx_file(self) -> ir.Model | None:
        return load_model(self._recipe.model) if Path(self._recipe.model).suffix.lower() == ".onnx" else None

    @property
    def is_pytorch(self) -> bool:
        return is_pytorch(self._recipe.model) if self._module is None else not is_keras_model(self._module)

    def model(self, recipe: Recipe, example: Any = None) -> Source:
        """`recipe` is the one that it was made with, and what has been learnt of the inputs since."""
        self._recipe = recipe
        if recipe.decode and recipe.decode.predictor:
            predictors = recipe.decode.state.keys() - recipe.state.keys()
            recipe = recipe.model_copy(update={"initial": _less(recipe.initial, predictors)})
        if is_keras_model(self._module):
            return keras_source(recipe, self._module, example)
        if not self.is_pytorch:
            return onnx_source(self.onnx_file.clone(), recipe) if self.onnx_file else _open_file(recipe)
        with working("Tracing"):
            network = self._opened_network()
            from deploykit.frontends import pytorch

            return pytorch.pytorch_source(network, recipe, example)

    def _opened_network(self) -> Any:
        if self._network is None:
            require_extra("torch", "torch", purpose="a PyTorch model")
            from deploykit.frontends import pytorch

            self._network = self.enter_context(pytorch.opened(self._recipe, self._module))
        return self._network

    @property
    def method(self) -> str | None:
        """Of a PyTorch model, once it is open."""
        return self._network and self._network.name

    def step(self, encoder: Source, graph: ir.Model, encoded: Sequence[Probe]) -> Source:
        """`graph` is the encoder's, and `encoded` holds its results at several sizes."""
        decode = self._recipe.decode
        assert decode and decode.step
        recipe = self._part_recipe(decode.step, encoder)
        if is_keras_model(decode.live_step) or is_keras(decode.step):
            return keras_source(recipe, decode.live_step, batch="batch")
        if decode.live_step is not None:
            raise DeploykitError('only a Keras model can be a live `step`. Name a method, as in step = "decode".')
        if _is_file(decode.step):
            return _open_file(recipe, is_step=True)
        network = self._sibling(decode.step)
        with working("Tracing the step"):
            from deploykit.frontends import pytorch

            return pytorch.step_source(network, recipe, decode, graph, encoded)

    def transducer_parts(self, encoder: Source) -> tuple[Part, Part]:
        """The predictor and the joiner. Each takes what the tables say of its own inputs."""
        decode = self._recipe.decode
        assert decode and decode.predictor and decode.joiner
        with naming(decode.joiner):
            joiner = self._part(self._part_recipe(decode.joiner, encoder), lambda required: required)
        recipe = without(self._part_recipe(decode.predictor, encoder), joiner.names)
        recipe = recipe.model_copy(update={"initial": _less(self._recipe.initial, self._recipe.state)})
        with naming(decode.predictor):
            predictor = self._part(recipe, lambda required: [decode.token or next(iter(required), ""), *decode.state])
        others = {*recipe.shape, *recipe.fix, *recipe.dtype}
        return replace(predictor, recipe=recipe), replace(joiner, recipe=without(joiner.recipe, others))

    def refuse_shared_variables(self, encoder: Source, parts: Sequence[Source]) -> None:
        if self._network is None:
            return
        from deploykit.frontends import pytorch

        for reader, writer in product(parts, [encoder, *parts]):
            if reader is not writer:
                with naming(reader.recipe.model):
                    pytorch.refuse_shared_variables(writer, reader)

    def _part(self, recipe: Recipe, choose: Callable[[list[str]], list[str]]) -> Part:
        """`choose` gives a method's inputs, from the parameters that need a value."""
        if _is_file(recipe.model):
            model = load_model(recipe.model)
            inputs = {str(value.name): dims(value) for value in model.graph.inputs if value.const_value is None}
            return Part(recipe, list(inputs), _less(inputs, recipe.fix), lambda own: onnx_source(model.clone(), own))
        network = self._sibling(recipe.model)
        from deploykit.frontends import pytorch

        parameters = pytorch.signature_of(network).parameters
        required = [name for name, each in parameters.items() if each.default is each.empty and name not in recipe.fix]
        return Part(recipe, list(parameters), dict.fromkeys(choose(required)), partial(pytorch.pytorch_source, network))

    def _part_recipe(self, source: str, encoder: Source) -> Recipe:
        """Whatever the tables say of inputs that the encoder does not have."""
        shared = without(self._recipe, encoder.names).model_dump(include={"simplify", "limit", "shape", "dtype", "fix"})
        return Recipe(model=source, **shared)

    def _sibling(self, source: str) -> Any:
        """Another method of the encoder's module."""
        if self._network is not None and source.isidentifier():
            return replace(self._network, method=source, notes=[])
        (path, names), (model_path, model_names) = split_source(source), split_source(self._recipe.model)
        classes = int(path.suffix.lower() == ".py" or names_a_module(source))  # TorchScript has no class to name
        same_class = path.resolve() == model_path.resolve() and names[:classes] == model_names[:classes]
        if self._network is None or not (same_class and names[classes:]):
            raise DeploykitError(
                "a PyTorch step shares the encoder's weights, so it must be a method or a submodule of the same "
                "class, as in net.py:Net.step. Wrap both in one class, or export the step and give its ONNX file."
            )
        return replace(self._network, method=".".join(names[classes:]), notes=[])


def _is_file(part: str) -> bool:
    return not part.isidentifier() and not is_pytorch(part)


def _less(table: Mapping[str, Any], names: Container[str]) -> dict[str, Any]:
    return {name: value for name, value in table.items() if name not in names}


@contextmanager
def naming(source: str) -> Iterator[None]:
    """Start a message with the file that it is about, unless it starts with a file already."""
    try:
        yield
    except DeploykitError as error:
        if str(error).startswith((source, os.sep)):
            raise
        raise type(error)(f"{source}: {error}") from error


def _open_file(recipe: Recipe, is_step: bool = False) -> Source:
    if is_keras(recipe.model):
        return keras_source(recipe)
    if is_tflite(recipe.model):
        return tflite_source(recipe, is_step)
    refuse_convertible(Path(recipe.model))
    return onnx_source(load_model(recipe.model), recipe, is_step)
