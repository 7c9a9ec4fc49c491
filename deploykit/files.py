"""Outputs appear whole or not at all, and never replace what deploykit did not make."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from deploykit.errors import DeploykitError


@contextmanager
def atomic_file(path: str | Path, is_ours: Callable[[Path], bool] = Path.is_file) -> Iterator[Path]:
    """Give a temporary path of the same name, which becomes `path` if the block succeeds."""
    final = Path(path).resolve()
    if final.exists() and not (final.is_file() and is_ours(final)):
        raise _not_ours(path)
    with _scratch_beside(final) as scratch:
        yield (new := scratch / final.name)
        with new.open("rb+") as written:
            os.fsync(written.fileno())
        new.replace(final)


@contextmanager
def atomic_folder(path: str | Path, is_ours: Callable[[Path], bool]) -> Iterator[Path]:
    """Give an empty folder, which becomes `path` if the block succeeds.

    A folder that is already there is replaced only if it is empty or `is_ours` says so.
    """
    final = Path(path).resolve()
    if Path.cwd().is_relative_to(final):
        raise DeploykitError(f"{path} is or holds the current folder, and would be replaced. Name a folder inside it.")
    if final.exists() and not (final.is_dir() and (not any(final.iterdir()) or is_ours(final))):
        raise _not_ours(path)
    with _scratch_beside(final) as scratch:
        new, old = scratch / "new", scratch / "old"
        new.mkdir()
        yield new
        try:
            if final.exists():
                final.rename(old)
            new.rename(final)
        finally:
            if old.exists() and not final.exists():
                old.rename(final)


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
