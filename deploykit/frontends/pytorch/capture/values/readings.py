"""What a clock or a random generator gives. It may feed statistics and messages, but no result."""

from typing import Any

import torch
from torch import Tensor

from deploykit.frontends.pytorch.capture.tracing.recording import recording, users_line
from deploykit.frontends.pytorch.capture.values.choices import Case, Undefined


class Reading(Undefined):
    """Of a clock. All that is made from it is one too."""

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


class Uniform(Undefined):
    """A draw from 0 up to 1. Teacher forcing compares it with a share, which is 0 outside training."""

    def __lt__(self, share: Any) -> Any:
        is_sure = isinstance(share, int | float) and not 0 < share < 1
        return bool(share >= 1) if is_sure else Reading(self._reason)._test()

    def __gt__(self, share: Any) -> Any:
        return torch.sym_not(self < share)

    __le__, __ge__ = __lt__, __gt__
