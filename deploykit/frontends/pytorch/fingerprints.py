"""Tell whether an object without slots has changed, such as a numpy array, a set or an iterator."""

import array
import gc
import io
import random
import sys
import zlib
from collections.abc import Iterator
from contextlib import suppress
from contextvars import ContextVar
from types import GeneratorType
from typing import Any

import numpy as np

from deploykit.frontends.pytorch.tables import (
    CONSTANTS,
    SEQUENCES,
)

# What changes inside the objects of these standard modules is a cache or an output, and bears on no result.
_INERT = {"builtins", "contextlib", "functools", "logging", "pathlib", "typing", "_io"}
_DEEPEST_OUTLINE = 4
_LARGEST_COPIED = 1 << 22  # bytes of a numpy array. A change to a larger one is seen, but cannot be undone


def fingerprint_of(value: Any) -> Any:
    """Something that changes whenever the object does, or None if it is not known to change."""
    if isinstance(value, np.ndarray):
        return value.tobytes() if value.nbytes <= _LARGEST_COPIED else zlib.crc32(value.tobytes())
    if isinstance(value, bytearray | array.array):
        return bytes(value)
    if isinstance(value, set):
        return frozenset(value)
    if isinstance(value, GeneratorType):
        frame = value.gi_frame
        return [frame.f_lasti, *map(id, frame.f_locals.values())] if frame else []
    if isinstance(value, ContextVar):
        return _outline(value.get(None), _DEEPEST_OUTLINE)
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, np.random.Generator | np.random.RandomState):
        return repr(value.bit_generator.state if isinstance(value, np.random.Generator) else value.get_state())
    if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
        with suppress(TypeError, NotImplementedError):  # it cannot be pickled
            return _shallow(value.__reduce__())
    if isinstance(value, io.BytesIO | io.StringIO):
        return value.closed or value.tell()
    module = type(value).__module__.partition(".")[0]
    if module in sys.stdlib_module_names and module not in _INERT and not isinstance(value, type):
        return _outline(getattr(value, "__dict__", None) or gc.get_referents(value), _DEEPEST_OUTLINE)
    return None


def _outline(value: Any, depth: int) -> Any:
    """Of the insides of an object whose methods are not followed."""
    if depth and isinstance(value, (tuple, dict, set, *SEQUENCES)):
        return [_outline(part, depth - 1) for part in (value.items() if isinstance(value, dict) else value)]
    return repr(value) if isinstance(value, CONSTANTS) else id(value)


def _shallow(state: Any) -> Any:
    if isinstance(state, tuple | list):
        return [_shallow(part) for part in state]
    return (
        state if isinstance(state, int | float | str) else fingerprint_of(state) if isinstance(state, Iterator) else 0
    )


def undo(value: Any, fingerprint: Any) -> None:
    if not isinstance(fingerprint, bytes | frozenset) or fingerprint_of(value) == fingerprint:
        return
    if isinstance(value, np.ndarray):
        value[...] = np.frombuffer(fingerprint, value.dtype).reshape(value.shape)  # type: ignore[arg-type]
    elif isinstance(value, set):
        value.clear()
        value.update(fingerprint)
    else:
        value[:] = array.array(value.typecode, fingerprint) if isinstance(value, array.array) else fingerprint
