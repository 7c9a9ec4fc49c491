import sys
from pathlib import Path
from typing import Annotated

import typer

from deploykit.cli import printing


def setup(
    tool: Annotated[str, typer.Argument(help="rknn: Rockchip's toolkit, which the -npu targets need.")],
    accept_licence: Annotated[
        bool, typer.Option("--accept-licence", "--accept-license", help="Accept its licence without being asked.")
    ] = False,
    python: Annotated[Path | None, typer.Option(help="Use this environment, or its Python, which has it.")] = None,
) -> None:
    """Install Rockchip's NPU toolkit in an environment of its own."""
    from deploykit.commands.setup import setup
    from deploykit.npu.environment import LICENCE, base_python, chosen_python

    if tool.lower() == "rknn" and not (accept_licence or python or chosen_python()) and sys.stdin.isatty():
        base_python()  # if there is none, there is nothing to ask
        question = f"Rockchip's toolkit has a proprietary licence: {LICENCE}\nDo you accept it?"
        accept_licence = typer.confirm(question, err=True)
    printing.show(
        setup(tool, accept_licence=accept_licence, python=python),
        lambda done: printing.say(f"The toolkit is {'now' if done.changed else 'already'} set up: {done.python}"),
    )
