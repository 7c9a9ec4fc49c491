"""Outputs appear whole or not at all, and never replace what deploykit did not make."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from deploykit.errors import DeploykitError


def seen_from(file: Path, other: Path) -> str:
    """The path by which a file names another, so that the two can move together."""
    return os.path.relpath(other.resolve(), file.resolve().parent)


def file_hash(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


@contextmanager
def atomic_file(path: str | Path, is_ours: Callable[[Path], bool] = Path.is_file) -> Iterator[Path]:
    """Give a temporary path of the same name, which becomes `path` if the block succeeds."""
    final = Path(path).resolve()

    def check() -> None:
        if final.exists() and not (final.is_file() and is_ours(final)):
            raise _not_ours(path)

    check()
    with _scratch_beside(final) as scratch:
        yield (new := scratch / final.name)
        with new.open("rb+") as written:
            os.fsync(written.fileno())
        check()
        new.replace(final)


def atomic_folder(path: str | Path, is_ours: Callable[[Path], bool]) -> AbstractContextManager[Path]:
    """Give an empty folder, which becomes `path` if the block succeeds.

    A folder that is already there is replaced only if it is empty or `is_ours` says so, before and after the block.
    """

    def contents(folder: Path) -> list[Path]:
        if (entries := list(folder.iterdir())) and not is_ours(folder):
            raise _not_ours(path)
        return entries

    return _replacing(path, contents)


def atomic_files(path: str | Path, is_ours: Callable[[Path], bool]) -> AbstractContextManager[Path]:
    """Give an empty folder. If the block succeeds, its files replace those in `path` that `is_ours` knows."""
    return _replacing(path, lambda folder: [entry for entry in folder.iterdir() if is_ours(entry)])


@contextmanager
def _replacing(path: str | Path, ours: Callable[[Path], list[Path]]) -> Iterator[Path]:
    """Nothing but `ours` is ever moved, so whatever else is in the folder, or arrives at any moment, stays."""
    final = Path(path).resolve()
    if Path.cwd().is_relative_to(final):
        raise DeploykitError(f"{path} is or holds the current folder, and would be replaced. Name a folder inside it.")

    def outdated() -> list[Path]:
        if final.exists() and not final.is_dir():
            raise _not_ours(path)
        return ours(final) if final.exists() else []

    outdated()
    with _scratch_beside(final) as scratch:
        new, old = scratch / "new", scratch / "old"
        new.mkdir()
        old.mkdir()
        yield new
        moves = [(entry, old / entry.name) for entry in outdated()]
        moves += [(entry, final / entry.name) for entry in new.iterdir()] if final.exists() else [(new, final)]
        _move_all(moves)


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    with ExitStack() as undo:
        for source, place in moves:
            if os.path.lexists(place):
                raise _not_ours(place)
            undo.callback(_move_back, source, place)
            source.rename(place)
        undo.pop_all()


def _move_back(source: Path, place: Path) -> None:
    if not os.path.lexists(source):
        place.rename(source)


def _not_ours(path: str | Path) -> DeploykitError:
    return DeploykitError(
        f"{path} holds something that deploykit did not make, and would be replaced. "
        "Choose another output path, or remove it."
    )


@contextmanager
def _scratch_beside(final: Path) -> Iterator[Path]:
    """On the same file system as `final`, so that a rename is atomic."""
    final.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".deploykit-", dir=final.parent) as scratch:
        try:
            yield Path(scratch)
        except OSError as error:
            # A full disk names no file, and the scratch folder means nothing to the user.
            if error.errno and (error.filename is None or str(error.filename).startswith(scratch)):
                error.filename = str(final)
            raise
