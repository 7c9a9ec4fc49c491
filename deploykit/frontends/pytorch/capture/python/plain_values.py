"""Where Python's own `if`, `for` or `**` runs, as in a generator, and must be given a plain value."""

import inspect
import sys
from types import CodeType
from typing import Any

from torch import Tensor

from deploykit.frontends.pytorch.capture.branching.lifting import has_unsure_keys
from deploykit.frontends.pytorch.capture.python.iterators import not_none, opened, taken
from deploykit.frontends.pytorch.capture.python.sequences import listed
from deploykit.frontends.pytorch.capture.tracing.conditions import truth
from deploykit.frontends.pytorch.capture.tracing.findings import RestartCapture
from deploykit.frontends.pytorch.capture.tracing.recording import recording, refusal
from deploykit.frontends.pytorch.capture.values.choices import Choice, is_unordered, narrowed, refuse_unordered
from deploykit.frontends.pytorch.capture.values.symbolic_lists import is_symbolic


def decided(test: Any) -> bool:
    if not isinstance(holds := truth(test), bool):
        _step_through(sys._getframe(1).f_code)
        raise refusal(
            "branches on a run-time value inside a generator or a context manager. Move that to a plain function."
        )
    return holds


def plain(value: Any) -> Any:
    """For Python's own `for`."""
    value = narrowed(listed(value) if isinstance(value, Tensor) else taken(opened(value), is_early=True))
    refuse_unordered(not_none(value))
    if isinstance(value, Choice) or is_symbolic(value) or (isinstance(value, dict) and has_unsure_keys(value)):
        _step_through(sys._getframe(1).f_code)
        raise refusal(
            "takes apart what is only known at run time, in a way that cannot be followed. Use `for` and `if`."
        )
    return value


def merged_in(value: Any) -> Any:
    """What `**` or `|` takes the items of."""
    changes_kind = is_unordered(value) and type(value) is not dict
    return plain(value) if changes_kind or (isinstance(value, dict) and has_unsure_keys(value)) else value


def step_through() -> None:
    """For a `try`, whose handlers Python would not run for an error that depends on run-time values."""
    _step_through(sys._getframe(1).f_code)


def _step_through(code: CodeType) -> None:
    """Next time, if it is a generator."""
    stepped, key = recording().findings.stepped, (code.co_filename, code.co_name)
    if code.co_flags & inspect.CO_GENERATOR and key not in stepped:
        stepped.add(key)
        raise RestartCapture
