"""The part of the export check that reads the recipe's samples, and what `verify` is later told of it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from deploykit.errors import DeploykitError
from deploykit.frontends.check.decoders import PartCheck, check_parts
from deploykit.frontends.check.recordings import MOST_SAMPLES, Recorded, compare_with_recordings
from deploykit.frontends.check.source_check import ExportCheck
from deploykit.graph.interface import model_interface
from deploykit.graph.metadata import SourceCheck
from deploykit.recipe import Recipe
from deploykit.samples import Samples

# Of the calibration samples, when the verdict rests on evaluation samples.
_FEW_SAMPLES = 8


def check_on_samples(
    check: ExportCheck,
    alone: ir.Model,
    undecoded: ir.Model,
    model: ir.Model,
    recipe: Recipe,
    method: str | None,
    parts: Sequence[PartCheck] = (),
) -> SourceCheck:
    """The samples are those of the whole `model`. Only the graph before its decoding loop has a source.

    `alone` is the recipe's own model, without its stages. `parts` are the checks of a decoder's own models.
    """
    sets = list(_readable_sets(recipe, model, check.notes))
    given, taken = sum(map(len, sets)), sum(check.on_samples(undecoded, samples, recipe) for samples in sets)
    if parts and recipe.decode and sets:
        check_parts(parts, undecoded, sets[0], recipe.decode)
    if method is None and recipe.outputs:  # an inner tensor could pass for a module's result, which has no name
        method = "run"
    fixed = {name: _plain(x) for name, x in recipe.fix.items()}
    found = SourceCheck(samples=taken, method=method, fixed=fixed, is_looped=bool(recipe.loop))
    if taken < given:
        check.notes.append(f"the source could not be run on {given - taken} of {given} samples that it was given")
    if given and not taken:
        found.unchecked = "the source takes none of the recipe's samples. Give samples that it runs on"
    if not (recipe.decode and recipe.decode.kind in ("sample", "forecast")):
        recorded = Recorded() if recipe.after else compare_with_recordings(undecoded, found, sets)
        if (recipe.after or (recipe.before and recorded.fault)) and any(each[0].recorded for each in sets):
            recorded = _compare_alone(alone, found, recipe) or recorded
        found.gives_recorded_results = not recipe.after
        found.recorded, found.recording_fault = recorded.samples, recorded.fault
        check.notes += [recorded.fault] if recorded.fault else []
    return found


def _compare_alone(alone: ir.Model, found: SourceCheck, recipe: Recipe) -> Recorded | None:
    """`record` sees what the model itself takes and gives, and none of its stages."""
    recorded = compare_with_recordings(alone, found, _readable_sets(recipe, alone, []))
    if recipe.before and recorded.samples and not recorded.fault:
        raise DeploykitError(
            "the samples were recorded at the model's own input, so they have been through `before` already. "
            "Give raw samples, such as an array or a table."
        )
    return recorded if recorded.samples else None


def _readable_sets(recipe: Recipe, model: ir.Model, notes: list[str]) -> Iterator[Samples]:
    """A sample that does not fit is an error for the command that needs it, and none for this one."""
    most, interface = MOST_SAMPLES, model_interface(model)
    interface = replace(interface, sample_rate=recipe.sample_rate or interface.sample_rate)
    for path in dict.fromkeys(filter(None, (recipe.data.evaluation, recipe.data.calibration))):
        try:
            samples = Samples(path, interface).spread(most)
        except DeploykitError as error:
            notes.append(_not_checked(error))
            continue
        errors = [_error_in(samples, index) for index in range(len(samples))]
        notes += [_not_checked(error) for error in errors if error][:1]
        if None in errors:
            most = _FEW_SAMPLES
            yield samples.select(index for index, error in enumerate(errors) if not error)


def _error_in(samples: Samples, index: int) -> DeploykitError | None:
    try:
        samples[index]
    except DeploykitError as error:
        return error
    return None


def _not_checked(error: DeploykitError) -> str:
    return f"the export was not checked on every sample: {str(error).rstrip('.')}"


def _plain(value: Any) -> Any:
    """What JSON cannot hold becomes a value that no recorded argument equals."""
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if isinstance(value, bool | int | float | str | None) else {}
