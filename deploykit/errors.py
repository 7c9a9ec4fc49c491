"""Errors that are meant for the user's eyes."""

import mmap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

# Memory that a forked process shares, so that the command line can name the stage in which native code crashed.
_STAGE = mmap.mmap(-1, 512)


class DeploykitError(Exception):
    """Bad input or a missing tool. The message names the place, the cause and the way out."""

    exit_status = 2


class NoEmulator(DeploykitError):
    """Nothing that could be installed on this machine runs a target's code."""


class CheckFailed(DeploykitError):
    """A result differs from its reference by more than is allowed."""

    exit_status = 1


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or else lists them."""
    choices = sorted(known)
    folded = {choice.lower(): choice for choice in choices}
    if nearest := get_close_matches(word.lower(), folded, n=1):
        return f"Did you mean {folded[nearest[0]]!r}?"
    return f"Choose from: {', '.join(choices)}."


@contextmanager
def located(place: object) -> Iterator[None]:
    """Start the message of any error with where it arose."""
    try:
        yield
    except DeploykitError as error:
        raise type(error)(f"{place}: {error}") from error


@contextmanager
def stage(doing: str) -> Iterator[None]:
    """Name the work in hand when a library fails inside it, as in `stage("simplifying the graph")`."""
    outer = _STAGE[:]
    _STAGE[:] = doing.encode(errors="replace")[: len(outer)].ljust(len(outer), b"\0")
    try:
        yield
    except (DeploykitError, OSError):
        raise
    except Exception as cause:
        said = str(cause).strip().splitlines()
        raise DeploykitError(f"failed while {doing}: {said[0] if said else type(cause).__name__}") from cause
    finally:
        _STAGE[:] = outer


def current_stage() -> str:
    """The innermost `stage` in progress, or an empty string."""
    return _STAGE[:].rstrip(b"\0").decode(errors="ignore")
