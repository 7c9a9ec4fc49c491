"""The values of tensors that depend on no input, for Python code that reads them: `if self.flag`, `range(self.steps)`.

torch.export's tensors have no values. So each call on such tensors is noted, and made again for real when it is asked.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.utils._pytree import tree_leaves, tree_map_only

from deploykit.frontends.pytorch.capture.sizes import SYMBOLIC


class _Call(NamedTuple):
    result: Tensor  # held, so that its id is not used again
    function: Callable[..., Any]
    arguments: tuple[Any, dict[str, Any]]
    place: int  # among the results


class Constants:
    def __init__(self) -> None:
        self._calls: dict[int, _Call] = {}
        self.written: dict[int, Tensor] = {}

    def note(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], results: Any) -> None:
        operands = leaves((args, kwargs))
        if all(not is_traced(x) or id(x) in self._calls for x in operands if isinstance(x, Tensor)) and all(
            not isinstance(x, SYMBOLIC) and (isinstance(x, Tensor) or not hasattr(x, "__torch_function__"))
            for x in operands
        ):
            for place, result in enumerate(tree_leaves(results)):
                if is_traced(result) and not any(result is x for x in operands):
                    self._calls.setdefault(id(result), _Call(result, function, (args, kwargs), place))

    def forget(self, tensor: Tensor) -> None:
        """It has been written to, and so has whatever it may be a view of."""
        if id(tensor) not in self.written:
            self.written[id(tensor)] = tensor
            for source in self._sources(tensor)[:1]:
                self.forget(source)

    def is_known(self, tensor: Tensor) -> bool:
        pending, seen = [tensor], set[int]()
        for each in pending:
            if id(each) in self.written or (is_traced(each) and id(each) not in self._calls):
                return False
            pending += [source for source in self._sources(each) if id(source) not in seen]
            seen.update(map(id, self._sources(each)))
        return True

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """With the real value of each tensor, all of which are known."""
        values: dict[int, Tensor] = {}

        def made(function: Callable[..., Any], arguments: Any) -> Any:
            args, kwargs = tree_map_only(FakeTensor, value, arguments)
            return function(*args, **kwargs)

        def value(tensor: Tensor) -> Tensor:
            if id(tensor) not in values:
                noted = self._calls[id(tensor)]
                values[id(tensor)] = tree_leaves(made(noted.function, noted.arguments))[noted.place]
            return values[id(tensor)]

        with ThreadPoolExecutor(1) as thread:  # torch.export's modes are those of this thread alone
            return thread.submit(torch.no_grad()(made), function, (args, kwargs)).result()

    def _sources(self, tensor: Tensor) -> list[Tensor]:
        noted = self._calls.get(id(tensor))
        return [x for x in leaves(noted.arguments) if isinstance(x, Tensor)] if noted else []


def is_traced(value: Any) -> bool:
    return isinstance(value, FakeTensor)


def leaves(tree: Any) -> list[Any]:
    """Of a call's arguments."""
    if isinstance(tree, slice):
        return leaves((tree.start, tree.stop, tree.step))
    if isinstance(tree, tuple | list | dict):
        return [leaf for item in (tree.values() if isinstance(tree, dict) else tree) for leaf in leaves(item)]
    return [tree]
