"""A variable that a loop or a branch has left with no one form. That matters only if it is used."""

from typing import Any, NoReturn

from deploykit.frontends.pytorch.capture.recording import refusal


class Lost:
    def __init__(self, reason: str) -> None:
        self._reason = reason

    def _refuse(self, *_: Any) -> NoReturn:
        raise refusal(f"uses {self._reason}")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # what a library asks of any object
            raise AttributeError(name)
        self._refuse()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        refuse_lost([args, kwargs])
        raise TypeError(function)

    __bool__ = __call__ = __getitem__ = __index__ = __iter__ = __len__ = __neg__ = __lt__ = __gt__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __matmul__ = _refuse


def refuse_lost(tree: Any) -> None:
    if isinstance(tree, Lost):
        tree._refuse()
    if isinstance(tree, tuple | list | dict):
        for item in tree.values() if isinstance(tree, dict) else tree:
            refuse_lost(item)
