from pathlib import Path
from typing import Annotated

import typer

from deploykit.cli import options
from deploykit.cli.printing import say, show
from deploykit.support.units import counted


def run(
    artifact: options.Artifact = None,
    data: options.Data = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A folder. Default: build/results.")] = None,
    device: options.Device = None,
    wav: Annotated[str | None, typer.Option(metavar="OUTPUT", help="Write this output as WAV files instead.")] = None,
) -> None:
    """Run an artifact on samples, and save a result file for each."""
    from deploykit.commands.run import Ran, run

    def for_people(ran: Ran) -> None:
        say(f"Wrote {counted(ran.samples, 'result')} to {ran.output}", "bold")
        say(f"Ran {ran.artifact} on {ran.place}, with {ran.data}.", "dim")

    show(run(artifact, data, output, device=device, wav=wav), for_people)
