"""Everything that a command prints. Text is always literal: never markup, never a terminal's control codes."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from rich.console import Console

T = TypeVar("T")
CONTROL_CODES = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
FIGURE = re.compile(r"[-+<>]?\d[\d,.e+-]*( ?(%|x|dB|[kKMG]i?B|B|[mµun]?s))?|-|")
PIPE_WIDTH = 10_000

# Which of --json and --debug were given.
switches: set[str] = set()


def show(result: T, for_people: Callable[[T], None]) -> None:
    """Print a command's result: a dataclass, or a list of them."""
    if "json" in switches:
        print(json.dumps(result, indent=2, default=_plain))
    else:
        for_people(result)


def say(text: str = "", style: str = "") -> None:
    """One line, in a rich style such as "bold", "dim" or "green"."""
    _console().print(printable(text), style=style, soft_wrap=True)


def warn(text: str) -> None:
    _console(stderr=True).print(printable(f"warning: {text}"), style="yellow", soft_wrap=True)


def error(text: str) -> None:
    _console(stderr=True).print(printable(f"error: {text}"), style="red", soft_wrap=True)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Columns of figures align to the right. With no headings, it is a list of labels and values."""
    from rich.table import Table

    cells = [[printable(str(cell)) for cell in row] for row in rows]
    grid = Table(box=None, show_header=bool(headings), header_style="dim", pad_edge=False)
    for i, column in enumerate(zip(*cells, strict=True)):
        figures = headings and all(FIGURE.fullmatch(cell) for cell in column)
        grid.add_column(
            printable(headings[i]) if headings else "", justify="right" if figures else "left", overflow="fold"
        )
    for row in cells:
        grid.add_row(*row)
    _console().print(grid)


def printable(text: str) -> str:
    return CONTROL_CODES.sub(lambda code: ascii(code[0])[1:-1], text)


def _console(stderr: bool = False) -> "Console":
    from rich.console import Console

    terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=None if terminal else PIPE_WIDTH)


def _plain(value: Any) -> object:
    return asdict(value) if hasattr(value, "__dataclass_fields__") else str(value)
