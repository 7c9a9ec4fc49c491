"""A source goes in, and one checked ONNX model comes out."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from deploykit.decoding import check_can_stream, compose
from deploykit.decoding.transducer import encoded_frames, prediction_of
from deploykit.errors import DeploykitError
from deploykit.frontends.check import ExportCheck, PartCheck, check_chunks, check_on_samples, check_results, check_valid
from deploykit.frontends.interface import (
    declare_limits,
    declare_observed,
    declare_state,
    named_array,
)
from deploykit.frontends.onnx_source import onnx_source
from deploykit.frontends.opening import Opener, naming
from deploykit.frontends.probes import CannotRun, Probe, Prober, source_limits
from deploykit.frontends.raw_samples import declare_raw_samples
from deploykit.frontends.source import Source
from deploykit.frontends.stages import StageChain, around_forecast
from deploykit.frontends.transducer import joiner_source, predictor_source
from deploykit.graph.metadata import Metadata, SourceCheck, is_exported
from deploykit.graph.reference import Reference, Run
from deploykit.graph.shapes import tensors
from deploykit.passes.base import Pass
from deploykit.passes.looping import looped, stepped
from deploykit.passes.pipeline import run_passes
from deploykit.passes.simplify import simplify
from deploykit.passes.streaming import make_streaming, start_states_afresh
from deploykit.recipe import Recipe
from deploykit.support.files import atomic_file
from deploykit.support.progress import working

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
        chain = StageChain(self.recipe, module, example, self.prepared, self.notes)
        self.recipe, decode = chain.recipe, chain.recipe.decode
        if decode and (self.recipe.stream or self.recipe.window):
            check_can_stream(decode)
        with naming(self.recipe.model), chain:
            stands_around = bool(decode and decode.kind == "forecast" and self.recipe.has_stages)
            stage = chain.model_alone() if stands_around else chain.whole()
            recipe, model, source = chain.recipe, stage.model, stage.source
            assert stage.check
            check, self.recipe, self.probes = stage.check, recipe, stage.check.probes
            checks = self._parts(chain.opener, source, model)
            chain.opener.refuse_shared_variables(source, [each.source for each in checks])
            parts = [each.model for each in checks]
            if recipe.loop:
                model = self._dumped("loop", self._looped(model, recipe.loop))
            if recipe.stream and not recipe.loop:
                model = self._dumped("stream", self._streamed(model, recipe.stream, source.run))
            undecoded = model.clone() if decode else model
            scores = tensors((parts or [model])[-1].graph.outputs)
            if decode:

                def lookup(key: str) -> np.ndarray:
                    return named_array(getattr(decode, key), source.weight, f"[decode] {key}")

                seen = (checks[-1] if checks else check).probes[0].results
                model = self._dumped("decode", compose(model, parts, decode, lookup, seen))
            if stands_around:
                model, check = around_forecast(chain, stage, model, self.notes)
            declare_limits(model, recipe.limit)
            declare_raw_samples(model, recipe.model_copy(update={"text": source.recipe.text}), scores)
            self.refuse_unsupported(model)
            check_valid(model)
            Reference(model)  # it must load
            alone = (chain.alone or stage).model
            source_check = check_on_samples(check, alone, undecoded, model, recipe, chain.opener.method, checks)
            Metadata.update(model, source_check=source_check)
        return model

    def prepared(self, source: Source, part: str = "") -> ir.Model:
        """One graph, from the source's form to the exported one."""
        self.notes += source.notes
        model = self._dumped(f"{part}source", source.model)
        declare_state(model, source.recipe, source.weight)
        with working("Simplifying"):
            run_passes(model, self._skipped, after=lambda name, result: self._dumped(part + name, result))
        self.refuse_unsupported(model)
        return model

    def _parts(self, opener: Opener, source: Source, encoder: ir.Model) -> list[PartCheck]:
        """The decoder's own models, each checked against its source. The last one scores the tokens."""
        if not (decode := self.recipe.decode) or not decode.parts:
            return []

        def part(key: str, open_source: Callable[[], Source]) -> PartCheck:
            with naming(decode.parts[key]):
                model = self.prepared(own := open_source(), f"{key}-")
                (check := PartCheck(model, own, self.notes)).on_made_up_inputs()
                return check

        if decode.step:
            return [part("step", lambda: opener.step(source, encoder, self.probes))]
        predicting, joining = opener.transducer_parts(source)
        predictor = part("predictor", lambda: predictor_source(predicting, decode))
        frames = self.probes[0].results[str(encoded_frames(encoder, decode).name)]
        prediction = predictor.probes[0].results[str(prediction_of(predictor.model, decode).name)]
        return [predictor, part("joiner", lambda: joiner_source(joining, decode, frames, prediction))]

    @property
    def _skipped(self) -> list[Pass]:
        return [] if self.recipe.simplify else [simplify]

    def _looped(self, step: ir.Model, size: str) -> ir.Model:
        if self.recipe.stream not in (None, size):
            raise DeploykitError(f"with `loop`, only the loop's own size can be streamed. Set stream = {size!r}.")
        model = looped(step, size, streamed=bool(self.recipe.stream))
        run_passes(model, self._skipped)
        inputs = tensors(model.graph.inputs, but=Metadata.of(step).state)
        example = {name: array[None].repeat(8, 0) for name, array in self.probes[0].feeds.items()}
        self.probes = Prober(inputs, by_steps := stepped(step), example, source_limits(self.recipe)).probes([size])
        check_results(model, self.probes, by_steps)
        declare_observed(model, self.probes)
        return model

    def _streamed(self, model: ir.Model, size: str, whole: Run) -> ir.Model:
        """`whole` runs the source."""
        probes = self.probes
        if state := Metadata.of(model).state:
            # The source was checked with states at random, and a stream starts from their first values.
            start_states_afresh(model)
            run_passes(model, self._skipped)
            whole = Reference(model).run
            feeds = [{name: x for name, x in probe.feeds.items() if name not in state} for probe in probes]
            probes = [Probe(probe.sizes, x, whole(x)) for probe, x in zip(probes, feeds, strict=True)]
        make_streaming(model, size)
        check_chunks(model, probes, whole)
        return model

    def _dumped(self, phase: str, model: ir.Model) -> ir.Model:
        if self.dump:
            self._phases += 1
            with atomic_file(self.dump / f"export-{self._phases:02}-{phase}.onnx") as path:
                ir.save(model, path)
        return model


def normalize(model: ir.Model, check: bool = True, note: Callable[[str], None] = lambda text: None) -> ir.Model:
    """Anyone's ONNX model in the exported form, as a recipe with no keys gives it. An exported one stays as it is."""
    if is_exported(model):
        return model
    recipe = Recipe(model="model")
    source = onnx_source(model.clone(), recipe)
    model = Export(recipe).prepared(source)
    for text in source.notes:
        note(text)
    if check and (reason := _unchecked(model, source)):
        note(f"the simplified graph was not checked against the file: {reason}")
        Metadata.update(model, source_check=SourceCheck(unchecked=reason))
    return model


def _unchecked(model: ir.Model, source: Source) -> str | None:
    """Check the graph, or else say why that cannot be done. Nobody is here to ask for an example."""
    if any(node.op_type.startswith(_RANDOM) for node in model.graph.all_nodes()):
        return "it draws random numbers. Take them as an input"
    try:
        ExportCheck(model, source, []).on_made_up_inputs()
    except CannotRun as refusal:
        return f"it takes no made-up input: {refusal.__cause__} Run `deploykit export` with --example first"
    return None
