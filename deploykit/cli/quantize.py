from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from deploykit.cli import options
from deploykit.cli.printing import say, show, table, warn
from deploykit.errors import CheckFailed
from deploykit.support.units import counted, decibels, figure, percent, size

if TYPE_CHECKING:
    from deploykit.commands.quantize import Quantized

# fp32 matrices under this size share one line of the table, when there are several.
SMALL_BYTES = 8192


def quantize(
    model: Annotated[Path | None, Argument(help="An fp32 ONNX file. Default: build/model.onnx.")] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="The file to write. Default: NAME_int8.onnx beside the model.")
    ] = None,
    calibration: Annotated[
        Path | None, Option(metavar="DATA", help="A folder of samples, or one file. Default: the recipe's.")
    ] = None,
    min_snr: options.MinSnr = None,
    min_agreement: options.MinAgreement = None,
    metric: options.Metric = None,
    max_drop: options.MaxDrop = None,
    target: Annotated[str, Option(help="The target, by name or file, to make the model fastest on.")] = "host",
    max_size: options.MaxSize = None,
) -> None:
    """Find the fastest precision for each weight matrix that keeps a budget.

    The default budget is 25 dB on every float output, and 98% agreement on every integer one.
    """
    from deploykit.commands.quantize import quantize

    result = quantize(
        model,
        output,
        calibration=calibration,
        min_snr=min_snr,
        min_agreement=min_agreement,
        metric=metric,
        max_drop=max_drop,
        target=target,
        max_size=max_size,
    )
    show(result, _for_people)
    for note in result.notes:
        warn(note)
    if result.failures:
        raise CheckFailed(f"{result.path} fits the size, but is over budget.")


def _for_people(result: "Quantized") -> None:
    small = [layer for layer in result.layers if layer.precision == "fp32" and layer.bytes < SMALL_BYTES]
    small = small if len(small) > 3 else []
    rows = [
        (layer.name, layer.precision, layer.rounding or "-", size(layer.bytes), percent(layer.error_share))
        for layer in result.layers
        if layer not in small
    ]
    if small:
        rows.append((f"{len(small)} small matrices", "fp32", "-", size(sum(layer.bytes for layer in small)), "-"))
    table(["layer", "precision", "rounding", "bytes", "share of error"], rows)
    if accuracy := result.accuracy:
        figures = [f"SNR {decibels(accuracy.snr)}"] * (accuracy.snr is not None)
        if "agreement" in (result.budget or ""):
            figures.append(f"agreement {percent(accuracy.agreement)} (with the fitted samples)")
        if accuracy.metric is not None and accuracy.reference_metric is not None:
            figures.append(f"metric {figure(accuracy.metric)} against {figure(accuracy.reference_metric)} in fp32")
        say(f"On {counted(accuracy.samples, 'sample')} held back from the fit, on this machine: {', '.join(figures)}.")
        say(f"The budget is {result.budget}.")
    if result.library_bytes is not None:
        say(f"The library for {result.target} will take {size(result.library_bytes)}.")
    say(
        f"Wrote {result.path} ({size(result.bytes)}, from {size(result.source_bytes)}), priced for {result.target}.",
        "bold",
    )
