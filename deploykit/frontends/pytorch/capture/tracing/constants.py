"""The tensors that depend on no input's values: constants, and what is made from sizes alone.

torch.export's tensors have no values. So each call on such tensors is noted. It is made again for real when Python
reads the result, as in `if self.flag` or `range(self.steps)`, and again in the program when a branch's result is needed
outside.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deploykit.frontends.pytorch.capture.tracing.sizes import Sizes
from deploykit.frontends.pytorch.internals import is_traced, storage_of, tree_leaves
from deploykit.frontends.pytorch.variables import SYMBOLIC, StandIn, is_same


class _Call(NamedTuple):
    result: Tensor  # held, so that its id is not used again
    function: Callable[..., Any]
    arguments: tuple[Any, dict[str, Any]]
    place: int  # among the results
    conditions: set[Any]  # what held of its sizes. Without that it may fail, as `torch.ones(n - 3)` does


class Constants:
    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self.noted: dict[int, _Call] = {}
        self._bases: dict[int, tuple[Tensor, Tensor]] = {}  # by storage: a marker's result, and what it is a view of
        self.written: dict[int, Tensor] = {}  # by id for the model's own tensors, and by storage for the others
        self.writes = Counter[int]()  # how many each has had
        self.relied_on: set[int] = set()  # the same keys, of those whose values the capture has taken for granted

    def note(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], results: Any) -> None:
        operands = leaves((args, kwargs))
        if all(not is_traced(x) or id(x) in self.noted for x in operands if isinstance(x, Tensor)) and all(
            isinstance(x, Tensor) or not hasattr(x, "__torch_function__") for x in operands
        ):
            arguments = mapped(lambda x: x, (args, kwargs))  # the caller may change its lists
            numbers = [n for x in operands for n in (x.shape if is_traced(x) else [x]) if isinstance(n, SYMBOLIC)]
            symbols = {symbol for number in numbers for symbol in number.node.expr.free_symbols}
            conditions = {x for x in self._sizes.assumed.conditions if symbols and x.free_symbols <= symbols}
            for place, result in enumerate(tree_leaves(results)):
                if is_traced(result) and not any(result is x for x in operands):
                    self.noted.setdefault(id(result), _Call(result, function, arguments, place, conditions))

    def note_view(self, view: Tensor, base: Tensor) -> None:
        self._bases[storage_of(view)] = view, base

    def is_marked_view(self, value: Any) -> bool:
        return is_traced(value) and self._bases.get(storage_of(value), (None,))[0] is value

    def forget(self, tensor: Tensor) -> None:
        """It has been written to, and so has whatever it is a view of."""
        root = self._root(tensor)
        self.written[self.key(root)] = root
        self.writes[self.key(root)] += 1

    def key(self, tensor: Tensor) -> int:
        """The same for all views of one tensor."""
        root = self._root(tensor)
        return storage_of(root) if is_traced(root) else id(root)

    def is_models(self, tensor: Tensor) -> bool:
        """Whether it is one of the model's own tensors, or a view of one."""
        return not is_traced(self._root(tensor))

    def symbols(self, tensor: Tensor) -> set[Any] | None:
        """PyTorch's symbols that it is made from, or None if it depends on more or cannot be made again here."""
        found: set[Any] = set()
        for each in self.sources(tensor):
            if isinstance(each, SYMBOLIC):
                found |= each.node.expr.free_symbols
            elif self.key(each) in self.written or (is_traced(each) and not self._can_repeat(each)):
                return None
        return found

    def _can_repeat(self, tensor: Tensor) -> bool:
        noted = self.noted.get(id(tensor))
        return noted is not None and all(x in self._sizes.assumed.conditions for x in noted.conditions)

    def is_known(self, tensor: Tensor) -> bool:
        return self.symbols(tensor) == set()

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """With the real value of each tensor, all of which are known."""
        tensors = [x for x in leaves((args, kwargs)) if isinstance(x, Tensor)]
        self.relied_on |= {self.key(x) for tensor in tensors for x in self.sources(tensor) if isinstance(x, Tensor)}

        def real() -> Any:
            made: dict[int, Tensor] = {}
            given = mapped(lambda x: self.repeated(x, _plain, made), (args, kwargs))
            return function(*given[0], **given[1])

        return self.outside(real)

    def outside(self, function: Callable[[], Any]) -> Any:
        """Out of torch.export's sight, whose modes are those of this thread alone."""
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(torch.no_grad()(function)).result()

    def repeated(self, value: Any, number: Callable[[Any], Any], made: dict[int, Tensor]) -> Any:
        """A tensor from its noted calls, made anew. `number` gives what to use for each run-time number."""
        if not is_traced(value):
            return number(value) if isinstance(value, SYMBOLIC) else value
        if id(value) not in made:
            noted = self.noted[id(value)]
            args, kwargs = mapped(lambda x: self.repeated(x, number, made), noted.arguments)
            made[id(value)] = tree_leaves(noted.function(*args, **kwargs))[noted.place]
        return made[id(value)]

    def are_equal(self, a: Any, b: Any, are_equal_numbers: Callable[[Any, Any], bool]) -> bool:
        """Whether two tensors are sure to have the same values."""
        if self.symbols(a) is None or self.symbols(b) is None or (a.dtype, a.dim()) != (b.dtype, b.dim()):
            return False
        if self.is_known(a) and self.is_known(b):
            return tuple(a.shape) == tuple(b.shape) and bool(self.call(torch.equal, a, b))
        return self._are_made_alike(a, b, are_equal_numbers)

    def leaves_a_weight_as_it_is(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> bool:
        """Whether a call that writes into a parameter changes nothing, as when each call clamps it to its range."""
        operands = leaves((args, kwargs))
        if not args or not isinstance(args[0], Tensor) or not isinstance(self._root(args[0]), torch.nn.Parameter):
            return False
        if any(
            isinstance(x, (StandIn, *SYMBOLIC)) or (isinstance(x, Tensor) and not self.is_known(x)) for x in operands
        ):
            return False

        def is_idle(target: Tensor, *rest: Any, **keys: Any) -> bool:
            function(copy := target.detach().clone(), *rest, **keys)
            return copy.shape == target.shape and torch.equal(copy, target)

        return bool(self.call(is_idle, *args, **kwargs))

    def is_zeros(self, tensor: Tensor) -> bool:
        return self.is_known(tensor) and not self.call(lambda x: bool(x.any()), tensor)

    def _are_made_alike(self, a: Any, b: Any, are_equal_numbers: Callable[[Any, Any], bool]) -> bool:
        if isinstance(a, SYMBOLIC) or isinstance(b, SYMBOLIC):
            return are_equal_numbers(a, b)
        if not is_traced(a) or not is_traced(b):
            return is_same(a, b)
        one, other = self.noted[id(a)], self.noted[id(b)]
        outlines = [(x.function, x.place, mapped(lambda _: None, x.arguments)) for x in (one, other)]
        pairs = zip(leaves(one.arguments), leaves(other.arguments), strict=False)
        return outlines[0] == outlines[1] and all(self._are_made_alike(*pair, are_equal_numbers) for pair in pairs)

    def _root(self, tensor: Tensor) -> Tensor:
        while is_traced(tensor) and storage_of(tensor) in self._bases:
            tensor = self._bases[storage_of(tensor)][1]
        return tensor

    def sources(self, tensor: Tensor) -> Iterator[Any]:
        """Itself, and each tensor and run-time number that it is known to be made from."""
        pending, seen = [tensor], {id(tensor)}
        for each in pending:
            yield each
            noted = self.noted.get(id(each))
            for source in leaves(noted.arguments) if noted else ():
                if isinstance(source, (Tensor, *SYMBOLIC)) and id(source) not in seen:
                    seen.add(id(source))
                    pending.append(source)


def _plain(number: Any) -> Any:
    """Of one whose formula has come down to a constant."""
    return {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(number)](number.node.expr)


def leaves(tree: Any) -> list[Any]:
    """Of a call's arguments."""
    if isinstance(tree, slice):
        return leaves((tree.start, tree.stop, tree.step))
    if isinstance(tree, tuple | list | deque | dict):
        return [leaf for item in (tree.values() if isinstance(tree, dict) else tree) for leaf in leaves(item)]
    return [tree]


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """A call's arguments, with the function applied to each leaf."""
    if isinstance(tree, slice):
        return slice(*mapped(function, (tree.start, tree.stop, tree.step)))
    if isinstance(tree, dict):
        return {key: mapped(function, item) for key, item in tree.items()}
    if isinstance(tree, tuple | list | deque):
        return (tuple if isinstance(tree, tuple) else list)(mapped(function, item) for item in tree)
    return function(tree)
