"""What a model keeps from call to call: whatever one call can leave different, on any path.

The first capture starts from the module as it was loaded. Each variable that it changes gets a layout, and the capture
starts over with the leaves of those as inputs, until no layout has to widen. The translation then drops each leaf that
no result depends on, such as one that every call writes before it reads it.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deploykit.errors import DeploykitError
from deploykit.frontends.pytorch.capture.bounding.invariants import Invariant
from deploykit.frontends.pytorch.capture.branching.merging import tree_at
from deploykit.frontends.pytorch.capture.carrying.capacity import Transition, check_growth, revise_capacities
from deploykit.frontends.pytorch.capture.carrying.layouts import Layout
from deploykit.frontends.pytorch.capture.carrying.variants import Carrier, Leaf
from deploykit.frontends.pytorch.capture.tracing.definitions import Repetition
from deploykit.frontends.pytorch.capture.tracing.findings import RestartCapture
from deploykit.frontends.pytorch.capture.tracing.recording import boxed, recording, refusal
from deploykit.frontends.pytorch.capture.values.choices import Undefined, give_up_altered
from deploykit.frontends.pytorch.events import Handle
from deploykit.frontends.pytorch.internals import is_traced
from deploykit.frontends.pytorch.tables import SEQUENCES
from deploykit.frontends.pytorch.variables import Path, Snapshot, is_under
from deploykit.symbolic.dims import Symbol
from deploykit.symbolic.sizes import symbols


@dataclass(frozen=True)
class StateTensor:
    name: str
    first: np.ndarray
    initial: Handle
    parameter: Handle
    next: Handle
    start: Callable[[Any], None]  # gives the module itself another first value of it


class KeptState:
    """It lasts from one attempt at a capture to the next."""

    def __init__(self) -> None:
        self.layouts: dict[Path, Layout] = {}
        self._given_up: dict[Path, Undefined] = {}  # the variables that hold a numpy array that changes, or the like
        # What has been proved of the numbers, in terms of the symbols that they had in that attempt.
        self._invariants: list[tuple[Invariant, dict[Any, Symbol]]] = []

    def enter(self, loaded: Snapshot) -> None:
        """Give each variable the value that it may have at the start of any call."""
        self._loaded, self._entered = loaded, {}
        for path, layout in self.layouts.items():
            firsts, leaves = layout.flattened(tree_at(path, loaded)), layout.leaves()
            handles = [Handle() for _ in leaves]
            parameters = [leaf.received(handle) for leaf, handle in zip(leaves, handles, strict=True)]
            self._entered[path] = list(zip(leaves, firsts, parameters, handles, strict=True))
        for path, entered in self._entered.items():
            loaded.put(path, self.layouts[path].value((each[2] for each in entered), self._carrier(path)))
        for path, undefined in self._given_up.items():
            loaded.put(path, undefined)
        now = self._symbols()
        for invariant, then in self._invariants:
            recording().sizes.invariants.append(invariant.renamed({x: now.get(key) for key, x in then.items()}))

    def leave(self, taken: Collection[str], given: Mapping[str, Any]) -> list[StateTensor]:
        """The states, with names other than those `taken`. It restarts the capture if this call has shown more.

        The recipe has `given` some of them other first values.
        """
        current, loaded = recording(), self._loaded
        end = current.snapshot([])
        if give_up_altered(loaded, end, ""):
            now = current.snapshot([])
            self._given_up |= {path: now[path] for path in end.differences(now)}
            raise RestartCapture
        if self._widen(end):
            self._invariants.clear()
            raise RestartCapture
        transitions = self._transitions(end, set(taken))
        for container, _, cause in current.copies:  # the next call would change what this one has copied
            if any(path[0] == id(container) for path in self.layouts):
                raise refusal(f"leaves a call that {cause}")
        self._bound([self._started(*each[:2], given.get(name)) for name, each in transitions.items()])
        for _, each, _ in transitions.values():
            check_growth(each)
        states = []
        for name, (path, (leaf, first, _, value, *_), handle) in transitions.items():
            initial, final = (current.send(boxed(x, leaf.dtype)) for x in (first, value))
            start = partial(_start, loaded, path, self.layouts[path], leaf)
            states.append(StateTensor(name, _array(first, leaf), initial, handle, final, start))
        return states

    def _transitions(self, end: Snapshot, names: set[str]) -> dict[str, tuple[Path, Transition, Handle]]:
        found = {}
        for path, entered in self._entered.items():
            layout, tree = self.layouts[path], self._tree(path, end)
            peaks = layout.peaks(tree_at(path, self._loaded)), layout.peaks(tree), dict[Any, Any]()
            for (leaf, first, parameter, handle), value in zip(entered, layout.flattened(tree), strict=True):
                name = self._loaded.name(path) + leaf.suffix or "state"
                while name in names or f"{name}_next" in names:
                    name = f"self.{name}"
                names |= {name, f"{name}_next"}
                own = [each.get(leaf.filling, {}) for each in peaks]
                found[name] = path, Transition(leaf, first, parameter, value, peaks=own), handle
        return found

    def _started(self, path: Path, transition: Transition, given: Any) -> Transition:
        """From the recipe's first value, if it has one. A number from a file or a weight is taken to be any."""
        leaf = transition.leaf
        if given is None or not leaf.is_number or leaf.filling:
            return transition
        first = (float if leaf.dtype == torch.float64 else int)(given) if isinstance(given, int | float) else None
        if first is not None and first < 0 <= leaf.least and leaf.dtype == torch.int64:
            if leaf.suffix:
                raise DeploykitError("[initial] starts a counter below 0 inside a container. Set it in the module.")
            self.layouts[path].widen(first, self._carrier(path))
            raise RestartCapture
        return transition._replace(first=first)

    def _bound(self, transitions: list[Transition]) -> None:
        """It restarts the capture if a list or a tensor is to have more room."""
        if revise_capacities(transitions, Repetition({}), symbols):
            for filling in (x.leaf.filling for x in transitions if x.leaf.filling and x.leaf.filling.invariant):
                self._invariants.append((filling.invariant, self._symbols()))
                filling.invariant = None
            raise RestartCapture

    def _symbols(self) -> dict[Any, Symbol]:
        """Of the numbers, by keys that are the same in each attempt."""
        sizes, found = recording().sizes, dict[Any, Any]()
        for path, entered in self._entered.items():
            for leaf, _, parameter, _ in (each for each in entered if each[0].is_number):
                key = leaf.filling or (path, leaf.suffix)  # a tensor's count is renamed as it gets room
                found[key] = own = sizes.symbol_of(parameter)
                found |= {(key, place): peak for place, peak in sizes.peaks.get(own, {}).items()}
        return found

    def _widen(self, end: Snapshot) -> bool:
        current, loaded = recording(), self._loaded
        written = [tensor for tensor in current.constants.written.values() if not is_traced(tensor)]
        overwritten = [path for path, tensor in loaded.tensors() if any(tensor is each for each in written)]
        is_wider = False
        for path in map(self._by_holder, [*loaded.differences(end), *overwritten]):
            if path not in self.layouts and path not in self._given_up and not is_under(path, self.layouts):
                self.layouts = {other: x for other, x in self.layouts.items() if not is_under(other, {path})}
                self.layouts[path], is_wider = Layout(in_place=not path[1:]), True
        # What lay in a container that is now kept as a copy is kept with it.
        self.layouts = {path: layout for path, layout in self.layouts.items() if path[0] in end.objects}
        is_wider |= self.layouts.keys() != self._entered.keys()
        for path, layout in self.layouts.items():
            for tree in (tree_at(path, loaded), self._tree(path, end)):
                if not layout.fits(tree):
                    layout.widen(tree, self._carrier(path))
                    is_wider = True
        return is_wider

    def _by_holder(self, path: Path) -> Path:
        """A list that has one name only is a value of that variable, like any other."""
        loaded = self._loaded
        while isinstance(value := loaded.objects[path[0]], SEQUENCES) and loaded.is_owned(value):
            if (slot := loaded.holders[path[0]][0]) is None:
                break
            path = slot
        return path

    def _tree(self, path: Path, end: Snapshot) -> Any:
        return tree_at(path, end, is_new=lambda value: id(value) not in self._loaded.objects)

    def _carrier(self, path: Path) -> Carrier:
        return Carrier(
            self._loaded.name(path),
            "from call to call",
            is_steady=lambda size: isinstance(size, int),
            is_lasting=lambda value: id(value) in self._loaded.objects,
            keeps_constants=True,
        )


def _start(loaded: Snapshot, path: Path, layout: Layout, leaf: Leaf, given: Any) -> None:
    """Outside a capture. A state that was None starts with zeros in its other tensors."""
    value = torch.as_tensor(np.broadcast_to(np.asarray(given), leaf.shape).copy()).to(leaf.dtype)  # type: ignore[arg-type]
    now = Snapshot([("", loaded.objects[path[0]])])[path]
    loaded.put(path, layout.replaced(now, leaf.suffix, value.item() if leaf.is_number else value))


def _array(first: Any, leaf: Leaf) -> np.ndarray:
    def values(x: Tensor) -> np.ndarray:
        return (x.double() if x.is_floating_point() else x).detach().numpy().copy()

    return recording().constants.call(values, boxed(first, leaf.dtype))
