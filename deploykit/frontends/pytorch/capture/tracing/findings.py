"""What one attempt at a capture leaves for the next."""

from dataclasses import dataclass, field
from enum import Enum, auto
from types import CodeType
from typing import Any


class Refused(BaseException):
    """Python that has no form in a graph. The message starts with its line. No `except Exception` may stop this."""


class RestartCapture(BaseException):
    """The capture must start over, with what it has learned."""


class Precaution(Enum):
    """A more general way to capture something. It is slower or refuses other things, so it waits until it is needed."""

    ARRAYS_AS_TENSORS = auto()  # so that numpy's arrays can change
    RECORDS_IN_PARTS = auto()  # the user's objects in lists, as `trees` explains
    FIXED_LENGTHS_UNROLLED = auto()
    NUMBERS_APART_FROM_TENSORS = auto()  # as `mixing` explains
    TENSORS_APART = auto()  # two that a branch chooses between, so that a write goes to the one that was chosen
    SIZES_APART = auto()  # of the cases of a tensor, so that a test of its size tells which it is
    KINDS_OF_NUMBER_APART = auto()  # bools, ints and floats
    SIGNED_ZEROS = auto()  # in complex tensors, where the sign makes a phase of pi or of minus pi


@dataclass
class Findings:
    """Loops and lists go by their lines."""

    precautions: set[Precaution] = field(default_factory=set)
    might_help: set[Precaution] = field(default_factory=set)  # others, if the model is refused
    rolled: set[str] = field(default_factory=set)  # loops that start on plain values, but must be rolled
    unrolled: dict[str, Refused | None] = field(default_factory=dict)  # with what refused each as a loop
    brief: set[str] = field(default_factory=set)  # `while` loops that have been seen to end after one iteration
    most_iterations: dict[str, int] = field(default_factory=dict)  # of `while` loops: a guess, until each has ended
    wrong_guesses: set[tuple[str, str, type]] = field(default_factory=set)  # a loop, a variable, and a `Carry`
    unordered_keys: set[Any] = field(default_factory=set)  # each with a kind of dict, where a branch decides its place
    plain_lists: set[str] = field(default_factory=set)  # `[None] * n`, whose items no one tensor can hold
    called_unseen: set[CodeType] = field(default_factory=set)  # the user's code that runs with no call in sight
    stepped: set[tuple[str, str]] = field(default_factory=set)  # by file and name: generators that branch at run time
    tags: dict[tuple[type, Any], int] = field(default_factory=dict)  # of the strings and enums that lists hold
    numpys_types: set[type] = field(default_factory=set)  # of its scalars, which become Python's as they are passed on
    passes_on_numpys: bool = False  # whether one of those has been
    changes_items: str = ""  # a line that writes into an item of a list of dynamic length

    def take(self, precaution: Precaution) -> None:
        """It returns only if that has been taken already."""
        if precaution not in self.precautions:
            self.precautions.add(precaution)
            raise RestartCapture
