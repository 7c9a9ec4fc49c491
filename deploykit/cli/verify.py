from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from deploykit.cli import options
from deploykit.cli.printing import say, show, table, warn
from deploykit.errors import CheckFailed
from deploykit.support.units import counted, decibels, percent

if TYPE_CHECKING:
    from deploykit.accuracy import OutputAccuracy
    from deploykit.commands.verify import Verification
    from deploykit.harness.drift import Drift

BARS = "▁▂▃▄▅▆▇█"
DECIBELS_PER_BAR = 3
STYLES = {"PASS": "bold green", "UNCHECKED": "bold yellow", "FAIL": "bold red"}


def verify(
    artifact: options.Artifact = None,
    data: options.Data = None,
    device: options.Device = None,
    min_snr: options.MinSnr = None,
    min_agreement: options.MinAgreement = None,
    metric: options.Metric = None,
    max_drop: options.MaxDrop = None,
    layers: Annotated[bool, typer.Option("--layers", help="Find the first layer that leaves the reference.")] = False,
    reference: Annotated[Path | None, typer.Option(help="The fp32 ONNX file. Default: the artifact's copy.")] = None,
) -> None:
    """Hold an artifact to its fp32 model, and that to your own.

    The budget is the one that the artifact was built to, unless you state another. It exits with 0 only for PASS.
    """
    from deploykit.commands.verify import verify

    result = verify(
        artifact,
        data,
        device=device,
        min_snr=min_snr,
        min_agreement=min_agreement,
        metric=metric,
        max_drop=max_drop,
        layers=layers,
        reference=reference,
    )
    show(result, describe)
    for note in result.notes:
        warn(note)
    if not result.passed:
        raise CheckFailed(f"{result.artifact} {reason(result)}.")


def reason(result: "Verification") -> str:
    """Why it is no PASS."""
    if not result.failures:
        return f"is unchecked: {'; '.join(result.unchecked)}"
    return f"{'is over budget' if result.over_budget else 'fails'}: {'; '.join(result.failures)}"


def describe(result: "Verification") -> None:
    accuracy = result.accuracy
    say(f"{result.verdict}  {result.artifact} against its fp32 model; budget: {result.budget}", STYLES[result.verdict])
    say(f"{counted(accuracy.samples, 'sample')} ({result.data}), run on {result.place}", "dim")
    say(result.source, "dim")
    say()
    rows = [
        [
            output.name,
            decibels(output.snr),
            "-" if output.cosine is None else f"{output.cosine:.6f}",
            f"{output.largest_error:.3g}",
            percent(output.agreement),
            (output.worst_sample or "-")
            + (f" ({decibels(output.worst_snr)})" if output.worst_sample and output.worst_snr else ""),
        ]
        for output in accuracy.outputs
    ]
    table(["output", "SNR", "cosine", "largest error", "agreement", "worst sample"], rows)
    for output in accuracy.outputs:
        if details := ", ".join(_details(output)):
            say(f"{output.name}: {details}.", "dim")
    if accuracy.metric is not None:
        say(f"Metric: {accuracy.metric:.4g}, and {accuracy.reference_metric:.4g} in fp32.")
    if result.drift:
        say()
        rows = [[d.output, f"{d.steps:,}", decibels(d.snr[0]), decibels(d.snr[-1]), _bars(d)] for d in result.drift]
        table(["output", "steps", "at first", "at last", "error against time"], rows)
    if result.layers is not None:
        say()
        table(
            ["layer", "operator", "SNR"], [[layer.name, layer.operator, decibels(layer.snr)] for layer in result.layers]
        )
        first = result.first_bad_layer
        say(
            f"The first layer to leave the reference is {first}." if first else "No layer leaves the reference.", "bold"
        )


def _details(output: "OutputAccuracy") -> Iterator[str]:
    if output.steady:
        yield "it hardly varies, so its SNR measures absolute error"
    if output.sentinels:
        yield f"{100 * output.sentinels:.3g}% of its values are masks or the like and no signal"
    if output.worst_channel:
        yield f"the worst is {output.worst_channel} at {decibels(output.worst_channel.snr)}"
    if output.silence_snr is not None:
        yield f"on silence it stays {decibels(output.silence_snr)} under its usual level"
    if output.quiet_snr is not None:
        yield f"quiet passages are at {decibels(output.quiet_snr)}"


def _bars(drift: "Drift") -> str:
    """Taller is more error."""
    step = len(drift.snr) // 33 + 1
    worst = [min(drift.snr[start : start + step]) for start in range(0, len(drift.snr), step)]
    tallest = min(min(worst), max(worst) - DECIBELS_PER_BAR * (len(BARS) - 1))
    return "".join(BARS[max(0, len(BARS) - 1 - round((snr - tallest) / DECIBELS_PER_BAR))] for snr in worst)
