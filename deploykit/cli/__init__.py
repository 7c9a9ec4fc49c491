"""The command line. It parses and prints; `deploykit.commands` does the work."""

import faulthandler
import os
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from io import TextIOWrapper
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand, TyperGroup

from deploykit import __version__
from deploykit.cli import printing
from deploykit.cli.display import terminal_or_pipe
from deploykit.errors import DeploykitError
from deploykit.support import progress
from deploykit.support.isolation import collect_garbage_rarely

COMMANDS = ["build", "export", "quantize", "compile", "run", "verify", "bench", "inspect", "targets", "doctor", "setup"]


def main() -> NoReturn:
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the locale cannot show is no reason to fail
    if "--debug" in sys.argv:
        faulthandler.enable()
    if "--help" in sys.argv:  # which should not wait for the imports below
        sys.exit(invoke(sys.argv[1:]))
    collect_garbage_rarely()
    os.environ["TVM_DEVICE_BACKEND_AUTOLOAD"] = "0"  # its back ends for GPUs are slow to import
    from deploykit.machines import host

    sys.exit(host().supervise(lambda: invoke(sys.argv[1:])))


def invoke(arguments: Sequence[str]) -> int:
    """Run one command in this process, and return its exit status."""
    printing.switches.clear()
    try:
        with terminal_or_pipe() as display, progress.shown_on(display):
            _app()(list(arguments), prog_name="deploykit")
    except SystemExit as finished:
        if isinstance(finished.code, int | None):
            return finished.code or 0
        printing.error(f"your code called sys.exit: {finished.code}")
        return 2
    except Exception as error:
        if "debug" in printing.switches:
            traceback.print_exception(error)
        printing.error(_explained(error))
        return error.exit_status if isinstance(error, DeploykitError) else 2
    return 0


def _explained(error: Exception) -> str:
    match error:
        case DeploykitError():
            return str(error)
        case OSError(strerror=str(cause), filename=file):
            return f"{file}: {cause}" if file else cause
        case MemoryError():
            return "out of memory. Use a smaller model, shorter samples or lower limits."
    said = str(error).strip().partition("\n")[0]
    return f"unexpected {type(error).__name__}: {said}. Run again with --debug for the traceback."


def _switches() -> list[Any]:
    """The options that every command takes, before or after its name."""

    def remember(option: typer.CallbackParam, given: bool) -> None:
        if given:
            printing.switches.add(str(option.name))

    def declared(
        json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.", callback=remember)] = False,
        debug: Annotated[bool, typer.Option("--debug", help="Show an error's traceback.", callback=remember)] = False,
    ) -> None: ...

    holder = typer.Typer(add_completion=False)
    holder.command()(declared)
    options = typer.main.get_command(holder).params
    for option in options:
        option.expose_value = False
    return options


class _Command(TyperCommand):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.params += _switches()


class _Group(TyperGroup):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.params += _switches()


def _show_version(given: bool) -> None:
    if given:
        print(f"deploykit {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Compile a trained recurrent model to a small, fast, verified C library.

    Exit status: 0 done, 1 a check failed, 2 bad input or a missing tool.
    """


def _app() -> typer.Typer:
    app = typer.Typer(
        cls=_Group,
        callback=_root,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    for name in COMMANDS:
        app.command(name, cls=_Command)(getattr(import_module(f"deploykit.cli.{name}"), name))
    return app
