"""A forecast feeds its model its own predictions, so the stages stand around the whole loop."""

from dataclasses import replace

import onnx_ir as ir

from deploykit.errors import DeploykitError
from deploykit.frontends.check import ExportCheck
from deploykit.frontends.source import Source
from deploykit.frontends.stages.chain import StageChain, StagePlace
from deploykit.frontends.stages.joining import joined
from deploykit.frontends.stages.stage import Stage
from deploykit.frontends.stages.transformers import Transformer
from deploykit.graph.interface import model_interface
from deploykit.graph.reference import Reference
from deploykit.recipe import Recipe
from deploykit.recipe.decoding import future_input
from deploykit.samples import Arrays, Samples


def around_forecast(chain: StageChain, step: Stage, loop: ir.Model, notes: list[str]) -> tuple[ir.Model, ExportCheck]:
    """deploykit wrote the loop, so it is its own source. The step in it is held to the user's."""
    source = Source(loop, Recipe(model=chain.recipe.model), Reference(loop).run, {}, step.source.weight, [])
    probe = ExportCheck(loop, source, notes).on_made_up_inputs()[0]
    middle = Stage(loop, source, step.input, str(loop.graph.outputs[0].name), probe.feeds | probe.results)
    whole = chain.whole(_with_known_features(chain, middle))
    return whole.model, _StepAndWhole(whole, chain.front, middle, step, notes)


def _with_known_features(chain: StageChain, loop: Stage) -> Stage:
    """Covariates among the history's features get their columns of each scaler, and the forecast the other columns."""
    decode = chain.recipe.decode
    assert decode
    if not (known := [each for each in decode.covariates if isinstance(each, int)]):
        return loop
    width = loop.seen[loop.input].shape[-1]
    predicted = [column for column in range(width) if column not in known]

    def narrowed(place: StagePlace, columns: list[int]) -> StagePlace | None:
        if not isinstance(link := place.link, Transformer) or link.widths not in ((1, 1), (width, width)):
            return None
        narrow = link.on_columns(columns)
        return place._replace(link=narrow) if narrow else None

    chain.after = [narrowed(place, predicted) or place for place in chain.after]
    ahead = [narrow for place in chain.before if (narrow := narrowed(place, known))]
    if len(ahead) < len(chain.before):
        raise DeploykitError(
            "[decode] covariates are some of the history's features, so `before` must treat each feature on its own, "
            "as a scikit-learn scaler does. Put any other stage in the model."
        )
    future = replace(loop, input=future_input(decode.history))
    return replace(joined(chain.ahead_of(ahead, future), future), input=loop.input) if ahead else loop


class _StepAndWhole(ExportCheck):
    """Holds the step to the samples too, as the stages before it leave them."""

    def __init__(self, whole: Stage, front: Stage | None, loop: Stage, step: Stage, notes: list[str]) -> None:
        super().__init__(whole.model, whole.source, notes)
        assert whole.check
        self.probes, self._front, self._loop, self._step = whole.check.probes, front, loop, step

    def on_samples(self, model: ir.Model, samples: Samples, recipe: Recipe) -> int:
        """`model` is the step."""
        assert self._step.check
        taken = super().on_samples(self.model, samples, recipe.model_copy(update={"decode": None}))
        given = Samples([self._at_the_loop(sample.arrays) for sample in samples], model_interface(self._loop.model))
        return min(taken, self._step.check.on_samples(model, given, recipe))

    def _at_the_loop(self, arrays: Arrays) -> Arrays:
        if not (front := self._front):
            return arrays
        made = front.start()({name: x for name, x in arrays.items() if name in front.values})
        return arrays | made | {self._loop.input: made[front.output]}
