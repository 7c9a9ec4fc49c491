"""A recipe's stages in their order: `features`, `before`, the model with its `window`, and `after`."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple, Self

import onnx_ir as ir

from deploykit import errors
from deploykit.errors import DeploykitError
from deploykit.frontends.check import ExportCheck
from deploykit.frontends.interface import check_names
from deploykit.frontends.opening import Opener, naming
from deploykit.frontends.source import Source, read_example, without
from deploykit.frontends.stages.features import WAVE, check_features_stream, features_source
from deploykit.frontends.stages.icefall import with_stated_window
from deploykit.frontends.stages.joining import joined
from deploykit.frontends.stages.links import TIME, Link, label_of, stage_link, without_inputs_of
from deploykit.frontends.stages.stage import Stage, data_inputs
from deploykit.frontends.stages.transformers import Transformer
from deploykit.frontends.stages.windows import Sliding, implied_sliding, stated_sliding, windowed
from deploykit.graph.metadata import Metadata
from deploykit.graph.shapes import dims, size_names, tensors
from deploykit.recipe import Recipe
from deploykit.recipe.schema import Shape

# Brings a source's graph to the exported form. The text starts the names of its phases.
Prepare = Callable[[Source, str], ir.Model]


class StagePlace(NamedTuple):
    link: Link | Transformer
    part: str = ""  # as `Prepare` takes it
    label: str = ""  # for messages. The model has none, since the whole export goes by its name


class StageChain(ExitStack):
    """Its stages' sources can run until it exits. A live `module` and `example` stand in for the recipe's."""

    def __init__(self, recipe: Recipe, module: Any, example: Any, prepare: Prepare, notes: list[str]) -> None:
        super().__init__()
        self.opener = Opener(recipe, module)
        if onnx_file := self.opener.onnx_file:
            recipe = with_stated_window(recipe, onnx_file, notes)
        self.recipe, self._example, self._prepare, self._notes = recipe, example, prepare, notes
        self.front: Stage | None = None  # all that comes before the model
        self.alone: Stage | None = None  # the model itself
        self._window = recipe.window  # until a stage has taken it
        self._streams = bool(recipe.stream or recipe.window)
        # The frames that the last stage gives at a time, once features or a window have made frames.
        self._pace: int | None = None

    def __enter__(self) -> Self:
        _check_keys(self.recipe)
        with ExitStack() as stack:
            model = Link(self.recipe, stack.enter_context(self.opener))
            self.before, self.after = (self._places(key, stack) for key in ("before", "after"))
            others = [place.link for place in (*self.before, *self.after) if isinstance(place.link, Link)]
            self._model = without_inputs_of(model, others)
            self.push(stack.pop_all())
        return self

    def model_alone(self) -> Stage:
        """For a decoding loop that feeds the model its own results, so that the stages stand around the loop."""
        return self.checked(self._model.first(self._example, {}))

    def whole(self, middle: Stage | None = None) -> Stage:
        """`middle` stands for the model. Afterwards `recipe` says whether the result is to be streamed."""
        chain, leading = self._features(), list[StagePlace]()
        for place in (*self.before, StagePlace(self._model), *self.after):
            link = place.link
            with naming(place.label):
                if middle and link is self._model:
                    stage = middle
                elif isinstance(link, Link):
                    stage = self._opened(link, place.part, chain, leading, middle)
                elif chain:
                    stage = self.checked(link.behind(chain.values[chain.output], chain.seen[chain.output]), place.part)
                else:
                    leading.append(place)
                    continue
            if leading and not chain:
                self._check_order(leading[0], stage.input)
                chain = self.ahead_of(leading, stage)
            if link is self._model:
                self.front, self.alone = chain, stage
            with naming(place.label):
                chain = joined(chain, stage, self.recipe.stream) if chain else stage
        assert chain
        return self._finished(chain)

    def checked(self, source: Source, part: str = "") -> Stage:
        """One graph in the exported form, held to its source."""
        model = self._prepare(source, part)
        check = ExportCheck(model, source, self._notes)
        probe, state, decode = check.on_made_up_inputs()[0], source.recipe.state, self.recipe.decode
        results = [str(value.name) for value in model.graph.outputs if value.name not in state.values()]
        output = decode.logits if decode and decode.logits in results else results[0]
        copy_of = None if output in probe.results else next(iter(probe.results))
        stage = Stage(model, source, self._input_of(source), output, {}, check, copy_of)
        return replace(stage, seen=probe.feeds | stage.completed(probe.results))

    def ahead_of(self, places: list[StagePlace], taker: Stage) -> Stage:
        """Transformers that come first take their name and their shape from the stage that follows."""
        stages = [taker]
        for transformer, part, label in reversed(places):
            assert isinstance(transformer, Transformer)
            with naming(label):
                name = stages[0].input
                stages.insert(0, self.checked(transformer.ahead_of(stages[0].values[name], stages[0].seen[name]), part))
        return reduce(joined, stages[:-1])

    def _places(self, key: str, stack: ExitStack) -> list[StagePlace]:
        places = []
        for keys in getattr(self.recipe, key):
            with naming(label := f"`{key}` {label_of(keys['model'])}"):
                link = Transformer.find(keys["model"]) or stage_link(keys, self.recipe, stack)
            places.append(StagePlace(link, f"{key}-", label))
        return places

    def _features(self) -> Stage | None:
        if not self.recipe.features:
            return None
        self._pace = 1
        return self.checked(features_source(self.recipe, self.recipe.stream or TIME), "features-")

    def _opened(
        self, link: Link, part: str, chain: Stage | None, leading: list[StagePlace], middle: Stage | None
    ) -> Stage:
        window = self._window if self._window and (not part or self._window.input in link.takes) else None
        link = link.with_window(window) if window else link
        if chain:
            source = link.after(chain, self._streams)
        else:
            source = self._first(link, leading, self._template(middle) if part else {}, slides=bool(window))
        if ((stored := Metadata.of(source.model)).stream or stored.decode) and self.recipe.has_stages:
            raise DeploykitError("deploykit has made it a stream or a decoder. Give the model that it was made from.")

        name, sliding = self._input_of(source), None
        if window:
            check_names("[window] input", [window.input or name], data_inputs(source), "input")
            sliding, self._window = stated_sliding(source, name, window), None
        elif chain and self._pace:
            sliding = implied_sliding(source, name, chain.values[chain.output], self._pace)
        stage = self._slid(source, sliding, part) if sliding else self.checked(source, part)
        self._pace = self._pace if sliding else self._pace and 1
        is_nameless = part == "after-" and link.opener.is_pytorch and not link.recipe.outputs
        return replace(stage, keeps_name=is_nameless and bool(self.recipe.decode))  # by which [decode] knows it

    def _first(self, link: Link, leading: list[StagePlace], template: dict[str, Shape], slides: bool) -> Source:
        """The first that is no transformer. Its example has been through those."""
        transformers = [place.link for place in leading if isinstance(place.link, Transformer)]
        widths = [width for each in transformers if not each.takes_any_width for width in each.widths] or [0]
        if slides or widths[0] != widths[-1]:
            link = link.apart_from_samples(widths[0], widths[-1])
        source = link.first(self._example, template)
        if not transformers or (name := self._input_of(source)) not in source.example:
            return source
        with errors.stage("transforming the example, which should be raw"):
            example = reduce(lambda x, transformer: transformer(x), transformers, source.example[name])
        return replace(source, example=source.example | {name: example})

    def _slid(self, source: Source, sliding: Sliding, part: str) -> Stage:
        sliding.fix_sizes(source)
        step = self.checked(source, part)
        self._streams |= bool(step.state)
        self._pace = sliding.frames_of(step.seen[step.input], step.seen[step.output]) or 1
        return self.checked(windowed(step, sliding, self.recipe.stream or TIME), f"{part}window-")

    def _template(self, middle: Stage | None) -> dict[str, Shape]:
        """The shapes that the library's input most likely has."""
        if self.recipe.sample_rate:
            return {WAVE: self.recipe.shape.get(WAVE, [1, self.recipe.stream or TIME])}
        if middle:
            return {middle.input: [dim or TIME for dim in dims(middle.values[middle.input])]}
        model = self._model
        declared = {
            name: [dim or TIME for dim in shape] for name in model.takes if (shape := model.opener.inputs[name])
        }
        return without(model.recipe, model.recipe.state).shape or declared

    def _input_of(self, source: Source) -> str:
        window, decode, inputs = self.recipe.window, self.recipe.decode, data_inputs(source)
        named = (window and window.input) or (decode and decode.history)
        return str(named) if named in inputs else next(iter(inputs), "")

    def _check_order(self, first: StagePlace, name: str) -> None:
        columns = self.recipe.columns
        if isinstance(first.link, Transformer) and columns:
            with naming(first.label):
                first.link.check_order(columns.get(name, []) if isinstance(columns, dict) else columns)

    def _finished(self, chain: Stage) -> Stage:
        """A state after features needs a stream, or each call would lose the samples between two frames."""
        recipe = self.recipe
        if not recipe.stream and (self._streams or (self._pace and chain.state)):
            sizes = size_names(chain.model)
            self.recipe = recipe = recipe.model_copy(update={"stream": TIME if TIME in sizes else [TIME, *sizes][-1]})
        if recipe.features and recipe.stream:
            check_features_stream(recipe)
        if chain.check:
            return chain
        text = chain.source.recipe.text or recipe.text
        own = recipe.model_copy(update={"state": chain.state, "shape": {}, "fix": {}, "decode": None, "text": text})
        inputs, example = tensors(chain.model.graph.inputs), chain.source.example
        with suppress(DeploykitError):  # the check on the samples tells of those that do not fit
            example = example | read_example(own, [tensor.name for tensor in inputs], inputs)
        source = replace(chain.source, recipe=own, example=example)
        check = ExportCheck(chain.model, source, self._notes)
        check.on_made_up_inputs()
        return replace(chain, source=source, check=check)


def _check_keys(recipe: Recipe) -> None:
    kind = recipe.decode and recipe.decode.kind
    if recipe.loop and (recipe.features or recipe.window):
        raise DeploykitError("with `features` or `window`, a step with [state] repeats by itself. Remove `loop`.")
    if kind == "forecast" and (recipe.features or recipe.window):
        raise DeploykitError("a forecast slides its own window over its history. Remove `features` and `window`.")
    if kind == "sample" and recipe.has_stages:
        raise DeploykitError("a model that samples reads its own tokens, so it takes no stages. Put them in the model.")
