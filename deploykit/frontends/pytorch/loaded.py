"""The module as it was loaded, to which each run of it returns."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType

import numpy as np
import torch
from torch import Tensor, nn

from deploykit.frontends.pytorch.internals import hooks_of_all_modules
from deploykit.frontends.pytorch.user_code import is_installed
from deploykit.frontends.pytorch.variables import Snapshot
from deploykit.frontends.pytorch.watching import Globals, Watcher, watching


class ModuleSnapshot:
    """All that can be reached from a model and the globals of its code, with copies of the tensors in there."""

    def __init__(self, model: nn.Module) -> None:
        self.roots: list[tuple[str, object]] = [("", model)]
        self.roots += [("hook", hook) for table in hooks_of_all_modules() for hook in table.values()]
        self.globals, self.variables = Globals(), Snapshot(self.roots)
        self.on_line: Watcher | None = None  # is shown each line that runs while it is `watched`
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}
        self._unsettled: dict[int, tuple[Tensor, Tensor]] = {}  # what those were for the weights that have settled
        self._copy_tensors()

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Run the model's code inside this, so that its globals are seen before it changes them."""
        with watching(self._include_globals, self.on_line):
            yield

    def restore(self) -> None:
        self.variables.restore()
        for tensor, saved in self._copies.values():
            put_back(tensor, saved)

    def settle_weights(self, calls: Iterable[Callable[[], object]]) -> None:
        """A parameter that each of the calls leaves at one value, as a clamp or a mask does, starts from that value.

        This is only a guess. If any call can change it further, the capture makes it a state: see `unsettle`.
        """
        weights, ends = [x for x, _ in self._copies.values() if isinstance(x, nn.Parameter)], []
        for call in calls:
            call()
            ends.append({id(x): x.detach().clone() for x in weights if not _are_equal(x, self._copies[id(x)][1])})
            if not ends[0]:
                break
        for key, value in ends[0].items():
            if all(key in end and _are_equal(end[key], value) for end in ends):
                self._unsettled[key], self._copies[key] = self._copies[key], (self._copies[key][0], value)
        self.restore()

    def unsettle(self, firsts: Sequence[np.ndarray]) -> bool:
        """Take the guess back for each weight that is among the states' first values. Whether there was one."""
        guesses = {key: self._copies[key][1].flatten().numpy() for key in self._unsettled}
        states = [key for key, x in guesses.items() if any(np.array_equal(x, first.ravel(), True) for first in firsts)]
        self._copies |= {key: self._unsettled.pop(key) for key in states}
        self.restore()
        return bool(states)

    def _include_globals(self, frame: FrameType) -> None:
        """Those of an installed package are its registries and caches, and are not ours to undo."""
        if not is_installed(frame.f_code.co_filename) and (roots := self.globals.new_in(frame.f_code, frame.f_globals)):
            self.roots += roots
            self.variables.include(roots)
            self._copy_tensors()

    def _copy_tensors(self) -> None:
        for _, tensor in self.variables.tensors():
            if id(tensor) not in self._copies and tensor.layout == torch.strided and not nn.parameter.is_lazy(tensor):
                self._copies[id(tensor)] = tensor, tensor.detach().clone()


def put_back(tensor: Tensor, saved: Tensor) -> None:
    """In place, so that its views follow."""
    if not _are_equal(tensor, saved):
        with torch.inference_mode(tensor.is_inference()):
            tensor.data = tensor.data.copy_(saved) if tensor.shape == saved.shape else saved.clone()


def _are_equal(a: Tensor, b: Tensor) -> bool:
    return (
        a.shape == b.shape
        and a.dtype == b.dtype
        and (torch.equal(a, b) or bool(((a == b) | (a != a) & (b != b)).all()))
    )
