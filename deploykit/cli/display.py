"""Progress on standard error: live bars on a terminal, and an occasional plain line in a pipe."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from deploykit.cli.printing import printable
from deploykit.support.progress import Display

SECONDS_BETWEEN_LINES = 10


@contextmanager
def terminal_or_pipe() -> Iterator[Display]:
    if not sys.stderr.isatty():
        yield _lines
        return
    from rich import progress as rich
    from rich.console import Console

    label = rich.TextColumn("{task.description}", markup=False)
    times = rich.TimeElapsedColumn(), rich.TimeRemainingColumn()
    columns = rich.SpinnerColumn(), label, rich.BarColumn(), rich.TaskProgressColumn(), *times
    bars = rich.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)

    @contextmanager
    def bar(description: str, total: int | None) -> Iterator[Callable[[], None]]:
        task = bars.add_task(printable(description), total=total)
        bars.start()
        try:
            yield lambda: bars.advance(task)
        finally:
            bars.remove_task(task)
            if not bars.tasks:
                bars.stop()

    try:
        yield bar
    finally:
        if bars.tasks:  # an error left a loop unfinished
            bars.stop()


@contextmanager
def _lines(description: str, total: int | None) -> Iterator[Callable[[], None]]:
    start = time.monotonic()
    done, last_line = 0, start

    def advance() -> None:
        nonlocal done, last_line
        done += 1
        if time.monotonic() - last_line > SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            left = f" of {total}, about {(last_line - start) / done * (total - done):,.0f} s left" if total else ""
            print(f"{printable(description)}: {done}{left}", file=sys.stderr)

    yield advance
