"""A value that a file could not give back. The model shows that it does not matter by never using it."""

from typing import Any, NoReturn

from torch import nn

from deploykit.errors import DeploykitError
from deploykit.frontends.pytorch.tables import OwnRecord


class UnknownValue:
    """It can be stored and passed on. Any other use raises `refusal`."""

    __slots__ = ("_refusal",)

    def __init__(self, refusal: str) -> None:
        self._refusal = refusal

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # what libraries ask of any object
            raise AttributeError(name)
        self._refuse()

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise DeploykitError(self._refusal)

    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __hash__ = __bool__ = _refuse
    __len__ = __iter__ = __contains__ = __getitem__ = __call__ = __index__ = __float__ = __str__ = __format__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse
    __matmul__ = __rmatmul__ = _refuse


class UnknownObject(UnknownValue, OwnRecord):
    """Of a class that is not loaded. It has the attributes that were saved, and nothing of its class."""


class UnknownLayer(nn.Module):
    def __init__(self, unknown: UnknownValue) -> None:
        super().__init__()
        self.unknown = unknown

    def forward(self, *arguments: Any, **keywords: Any) -> NoReturn:
        self.unknown()
