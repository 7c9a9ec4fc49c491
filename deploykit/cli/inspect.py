"""`deploykit inspect`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from deploykit.cli.export import interface_rows
from deploykit.cli.printing import say, show, table
from deploykit.support import units

if TYPE_CHECKING:
    from deploykit.commands.inspect import ArtifactSummary, ModelSummary


def inspect(
    source: Annotated[
        Path | None, typer.Argument(help="An ONNX file or an artifact. Default: the model in build/.")
    ] = None,
    recipe: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a first recipe for the model.")] = None,
) -> None:
    """Show the inputs, outputs, layers and cost of a model or an artifact."""
    from deploykit.commands.inspect import ModelSummary, inspect

    result = inspect(source, recipe=recipe)
    if isinstance(result, ModelSummary):
        show(result, _model)
    else:
        show(result, _artifact)


def _model(result: "ModelSummary") -> None:
    say(f"{result.path}: ONNX opset {result.opset}", "bold")
    rows = _interface(result) + [["likely state", name, f"from {y}"] for name, y in result.likely_state.items()]
    table([], rows + [["layer", layer.name, layer.description] for layer in result.layers])
    say(f"{units.counted(result.parameters, 'parameter')}; {result.multiply_adds_per_step:,} multiply-adds per step.")
    for node in result.unsupported:
        say(f"Unsupported: {node}", "red")
    if not result.unsupported:
        say("Every operator is supported.", "green")
    if result.recipe:
        say(f"Wrote {result.recipe}.")


def _artifact(result: "ArtifactSummary") -> None:
    threads, calls = units.counted(result.threads, "thread"), units.counted(result.kernel_calls, "kernel call")
    say(f"{result.path}: {result.name} for {result.target}, {threads}, {calls}", "bold")
    rows = _interface(result) + [["memory", part, units.size(count)] for part, count in result.bytes.items()]
    table([], rows + [["weights", precision, units.size(count)] for precision, count in result.weight_bytes.items()])


def _interface(result: "ModelSummary | ArtifactSummary") -> list[list[str]]:
    return interface_rows(result) + [["limit", size, f"{limit:,}"] for size, limit in result.limits.items()]
