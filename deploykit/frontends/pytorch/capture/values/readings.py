"""Clock readings, random draws and text. They may feed statistics and messages, but no result."""

from typing import Any

import torch
from torch import Tensor

from deploykit.frontends.pytorch.capture.tracing.recording import recording, users_line
from deploykit.frontends.pytorch.capture.values.choices import Case, Undefined

_GIVE_TEXT = ("center", "ljust", "lower", "lstrip", "replace", "rjust", "rstrip", "strip", "title", "upper", "zfill")


class Reading(Undefined):
    """All that is made from it is one too. A test of it is refused only if a result depends on that."""

    def _passed_on(self, *_: Any, **__: Any) -> "Reading":
        return Reading(self._reason, self._first_use or users_line())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._passed_on()

    def _tensor(self, dtype: torch.dtype) -> Tensor:
        return recording().unavailable(self._reason, ((), dtype))

    def _test(self, *_: Any) -> Any:
        return self._tensor(torch.bool).item()

    def _cases(self) -> list[Case]:  # type: ignore[override]
        return [(True, self._test())]

    __call__ = __getitem__ = _passed_on
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _test
    __hash__ = Undefined._refuse


class Message(Undefined):
    """Made from a run-time value. Its methods that give more text pass it on."""

    def __init__(self) -> None:
        super().__init__(f"text that {users_line()} makes from a run-time value. Use the value itself.")

    def _passed_on(self, *_: Any, **__: Any) -> "Message":
        return self

    def __getattr__(self, name: str) -> Any:
        return (lambda *args: self) if name in _GIVE_TEXT else super().__getattr__(name)


class Uniform(Undefined):
    """A draw from 0 up to 1. Teacher forcing compares it with a share, which is 0 outside training."""

    def __lt__(self, share: Any) -> Any:
        is_sure = isinstance(share, int | float) and not 0 < share < 1
        return bool(share >= 1) if is_sure else Reading(self._reason)._test()

    def __gt__(self, share: Any) -> Any:
        return torch.sym_not(self < share)

    __le__, __ge__ = __lt__, __gt__
