"""`deploykit export`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from deploykit.cli.printing import say, show, table, warn
from deploykit.cli.recipe_flags import with_recipe_flags
from deploykit.support import units

if TYPE_CHECKING:
    from deploykit.commands.export import Exported


@with_recipe_flags
def export(
    source: Annotated[str | None, Argument(help="A recipe, a model or net.py:Class. [default: deploy.toml]")] = None,
    output: Annotated[Path | None, Option("--output", "-o", metavar="FILE", help="[default: build/model.onnx]")] = None,
    calibration: Annotated[Path | None, Option(metavar="DATA", help="Samples for `quantize`.")] = None,
    evaluation: Annotated[
        Path | None, Option(metavar="DATA", help="Samples for the export check and `verify`.")
    ] = None,
    dump: Annotated[Path | None, Option(metavar="FOLDER", help="Keep the graph after each phase.")] = None,
    **keys: Any,
) -> None:
    """Turn a trained model into one simplified ONNX file, checked against its source.

    Each option is a key of the recipe, and overrides it. Repeat an option to give several inputs.
    """
    from deploykit.commands.export import export

    data = {key: path for key, path in (("calibration", calibration), ("evaluation", evaluation)) if path}
    show(export(source, output, dump=dump, data=data, **keys), _for_people)


def interface_rows(result: Any) -> list[list[str]]:
    """Of anything with `inputs`, `outputs` and `state`."""
    tensors = [*(("input", x) for x in result.inputs), *(("output", x) for x in result.outputs)]
    rows = [[side, x.name, f"{x.dtype}{units.shape_text(x.shape)}"] for side, x in tensors]
    return rows + [["state", name, f"from {output}"] for name, output in result.state.items()]


def _for_people(result: "Exported") -> None:
    for note in result.notes:
        warn(f"{note}.")
    rows = interface_rows(result)
    if result.stream:
        delay = (
            f"a delay of {units.counted(result.delay, 'frame')}, so it needs a flush" if result.delay else "no delay"
        )
        rows.append(["stream", result.stream, delay])
    table([], rows + [["layer", layer.name, layer.description] for layer in result.layers])
    tried = {size: sorted({sizes[size] for sizes in result.checked_at}) for size in result.checked_at[0]}
    where = "; ".join(f"{size} = {', '.join(map(str, values))}" for size, values in tried.items())
    real = f" So it does on {units.counted(result.checked_samples, 'real sample')}." * bool(result.checked_samples)
    say(f"Matches its source{' at ' * bool(where)}{where}.{real}", "green")
    say(f"Wrote {result.path} ({units.size(result.bytes)}).")
