"""A source goes in, and one checked ONNX model comes out."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx_ir as ir

from deploykit.errors import DeploykitError
from deploykit.exporter.check import check_chunks, check_results, check_valid
from deploykit.exporter.decoding import compose
from deploykit.exporter.interface import check_names, check_state, declare_limits, declare_outputs, declare_state
from deploykit.exporter.looping import looped
from deploykit.exporter.onnx_source import onnx_source
from deploykit.exporter.opening import Opener, naming
from deploykit.exporter.probes import CannotRun, Probe, Prober
from deploykit.exporter.shapes import dims, size_names, with_inferred_shapes
from deploykit.exporter.simplify import simplified
from deploykit.exporter.source import Source
from deploykit.exporter.standardize import upgraded
from deploykit.files import atomic_file
from deploykit.graph.build import make_names_unique
from deploykit.graph.cells import fuse_cells
from deploykit.graph.edit import prune
from deploykit.graph.reference import Reference
from deploykit.graph.streaming import make_streaming
from deploykit.metadata import Metadata, is_exported
from deploykit.progress import working
from deploykit.recipe import Recipe
from deploykit.samples import Tensor

_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")


@dataclass
class Export:
    """One export, and what it learns on the way."""

    recipe: Recipe
    # Raises if the compiler cannot take a graph. It is asked before any graph is run.
    refuse_unsupported: Callable[[ir.Model], None] = lambda model: None
    dump: Path | None = None
    notes: list[str] = field(default_factory=list)
    probes: list[Probe] = field(default_factory=list)
    _phases: int = 0

    def run(self, module: Any = None, example: Any = None) -> ir.Model:
        """`module` is a live PyTorch model that stands in for the recipe's, and `example` its inputs."""
        recipe, decode = self.recipe, self.recipe.decode
        with Opener(recipe, module, example) as opener, naming(recipe.model):
            source, step = opener.model(), None
            model = self.prepared(source, recipe)
            self.probes = _checked(model, source, recipe)
            if decode and decode.step:
                with naming(decode.step):
                    step_source, step_recipe = opener.step(source, self.probes)
                    step = self.prepared(step_source, step_recipe, "step-")
                    _checked(step, step_source, step_recipe)
            if decode:
                model = self._dumped("decode", compose(model, step, decode))
            if recipe.loop:
                model = self._dumped("loop", self._looped(model, recipe.loop))
            if recipe.stream and not recipe.loop:
                model = self._dumped("stream", self._streamed(model, recipe.stream))
            declare_limits(model, recipe.limit)
            self.refuse_unsupported(model)
            check_valid(model)
            Reference(model)  # it must load
        return model

    def prepared(self, source: Source, recipe: Recipe, part: str = "") -> ir.Model:
        """One graph, from the source's form to the exported one."""
        self.notes += source.notes
        model = self._dumped(f"{part}source", source.model)
        declare_state(model, recipe, source.weight)
        model = self._dumped(f"{part}opset", upgraded(model))
        if recipe.simplify:
            with working("Simplifying"):
                model = self._dumped(f"{part}simplify", simplified(model))
        model = _tidied(model)
        fuse_cells(model)
        model = self._dumped(f"{part}cells", _tidied(model))
        self.refuse_unsupported(model)
        return model

    def _looped(self, step: ir.Model, size: str) -> ir.Model:
        if self.recipe.stream not in (None, size):
            raise DeploykitError(f"with `loop`, only the loop's own size can be streamed. Set stream = {size!r}.")
        model = looped(step, size, streamed=bool(self.recipe.stream))
        if self.recipe.simplify:
            model = simplified(model)
        model = _tidied(model)
        fuse_cells(model)
        model = _tidied(model)
        inputs = [tensor for tensor in _inputs(model) if tensor.name not in self.recipe.state]
        example = {name: array[None] for name, array in self.probes[0].feeds.items()}
        self.probes = Prober(inputs, Reference(step).run_sample, example, self.recipe.limit).probes()
        check_results(model, self.probes)
        declare_outputs(model, self.probes)
        return model

    def _streamed(self, model: ir.Model, size: str) -> ir.Model:
        check_names("stream", [size], size_names(model), "run-time size")
        make_streaming(model, size)
        if not self.recipe.state:
            check_chunks(model, Metadata.of(model).state, self.probes)
        return model

    def _dumped(self, phase: str, model: ir.Model) -> ir.Model:
        if self.dump:
            self._phases += 1
            with atomic_file(self.dump / f"export-{self._phases:02}-{phase}.onnx") as path:
                ir.save(model, path)
        return model


def normalize(model: ir.Model, check: bool = True) -> ir.Model:
    """Anyone's ONNX model in the exported form, as a recipe with no keys gives it. An exported one stays as it is."""
    if is_exported(model):
        return model
    recipe = Recipe(model="model")
    source = onnx_source(model.clone(), recipe)
    model = Export(recipe).prepared(source, recipe)
    # Some inputs cannot be made up, and nobody is here to ask for an example. `verify` still takes real ones.
    with suppress(CannotRun):
        if check and not any(node.op_type.startswith(_RANDOM) for node in model.graph.all_nodes()):
            _checked(model, source, recipe)
    return model


def _checked(model: ir.Model, source: Source, recipe: Recipe) -> list[Probe]:
    named = [dim for shape in recipe.shape.values() for dim in shape if isinstance(dim, str)]
    with working("Checking against the source"):
        probes = Prober(_inputs(model), source.run, source.example, recipe.limit).probes(must_vary=named)
        for probe in probes:
            check_state(recipe.state, probe.feeds, probe.results)
        check_results(model, probes)
    declare_outputs(model, probes)
    return probes


def _tidied(model: ir.Model) -> ir.Model:
    prune(model.graph)
    make_names_unique(model.graph)
    return with_inferred_shapes(model)


def _inputs(model: ir.Model) -> list[Tensor]:
    return [Tensor(str(v.name), v.dtype.numpy().name, tuple(dims(v))) for v in model.graph.inputs]  # type: ignore
