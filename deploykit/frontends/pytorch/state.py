"""State that a module keeps in attributes or buffers, found by calling it a few times."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from deploykit.errors import DeploykitError
from deploykit.frontends.pytorch.variables import Path, Snapshot, Variables, is_same

STARTED = "started"  # a state of our own, for a module whose first call is like no other
_NUMBERS = (bool, int, float)
Results = list[np.ndarray]


class Moment:
    """A model's attributes, with copies of the tensors that it may write to."""

    def __init__(self, model: nn.Module) -> None:
        self.variables = Variables({module: name for name, module in model.named_modules()})
        self.snapshot = self.variables.snapshot()
        self.values = {path: _copy(path, value) for path, value in self.snapshot.leaves.items()}

    def restore(self, attributes: Collection[Path] | None = None) -> None:
        self.variables.restore(self.snapshot, attributes)
        for path, value in self.snapshot.leaves.items():
            is_chosen = attributes is None or path[:2] in attributes
            if is_chosen and not _are_equal(value, saved := self.values[path]):
                value.data = value.data.copy_(saved) if value.shape == saved.shape else saved.clone()

    def under(self, attribute: Path) -> dict[Path, Any]:
        return {path: value for path, value in self.values.items() if path[:2] == attribute}

    def changes(self, other: "Moment") -> list[Path]:
        """The leaves that differ, or that only one has."""
        ours, theirs = self.values, other.values
        return [x for x in ours | theirs if x not in ours or x not in theirs or not _are_equal(ours[x], theirs[x])]


@dataclass
class State:
    """How the method's call begins and ends. By default the attributes are as the module was loaded."""

    loaded: Moment
    running: Moment | None = None  # after a first call
    attributes: set[Path] = field(default_factory=set)  # those that are as in `running`, but for the states
    paths: dict[str, Path] = field(default_factory=dict)  # by each state's name
    ignored: set[Path] = field(default_factory=set)  # attributes that change to no effect
    marks_start: bool = False

    def first_values(self) -> dict[str, np.ndarray]:
        """Zeros for what starts as None or empty."""
        firsts = {}
        for name, later in self.examples().items():
            first = self.loaded.values.get(self.paths[name])
            first = _array(first) if isinstance(first, (Tensor, *_NUMBERS)) else np.zeros(0)
            fits = first.size and first.ndim <= later.ndim and _broadcasts(first.shape, later.shape)
            firsts[name] = np.broadcast_to(first if fits else 0, later.shape).astype(later.dtype)
        return firsts | ({STARTED: np.zeros(1, bool)} if self.marks_start else {})

    def examples(self) -> dict[str, np.ndarray]:
        return {name: _array(self.running.values[path]) for name, path in self.paths.items() if self.running}

    def has_started(self, states: Sequence[Tensor]) -> Any:
        return states[-1] if self.marks_start else True

    def put(self, states: Sequence[Tensor]) -> None:
        if self.running:
            self.running.variables.restore(self.running.snapshot, self.attributes)
            for path, tensor in zip(self.paths.values(), states, strict=False):
                like = self.running.values[path]
                self.running.variables.put(path, tensor.to(like.dtype) if isinstance(like, Tensor) else tensor.item())

    def read(self) -> tuple[Any, ...]:
        now = self.loaded.variables.snapshot() if self.paths else Snapshot()
        values = [now[path] for path in self.paths.values()]
        values += [[True]] * self.marks_start
        return tuple(value.clone() if isinstance(value, Tensor) else torch.tensor(value) for value in values)

    def add(self, paths: Iterable[Path], taken: Collection[str]) -> None:
        for path in paths:
            name = self.loaded.variables.name(path)
            self.paths["self." + name if name in (*taken, STARTED) else name] = path
            self.attributes.add(path[:2])

    def drop(self, names: Collection[str]) -> None:
        self.paths = {name: path for name, path in self.paths.items() if name not in names}
        self.marks_start &= STARTED not in names

    def missed(self, changed: Iterable[Path]) -> list[Path]:
        """Of the leaves that the code may change, those that it never did when it was called."""
        assert self.running
        values = self.running.snapshot.leaves
        return [
            path
            for path in changed
            if path[:2] not in self.ignored and path not in self.paths.values()
            if isinstance(values.get(path), (Tensor, *_NUMBERS)) and not isinstance(values[path], nn.Parameter)
        ]


def find_state(
    state: State,
    calls: Sequence[Callable[[], Results]],
    resized: Mapping[str, Callable[[], Results]],
    taken: Collection[str],
) -> None:
    """`calls` call the method as it stands, each with other inputs. `resized` do so with one run-time size changed."""
    loaded, model = state.loaded, state.loaded.variables.root

    def history(resetting: Collection[Path] = (), start: Callable[[], None] = lambda: None) -> list[Results]:
        loaded.restore()
        start()
        results = []
        for call in calls:
            results.append(call())
            loaded.restore(resetting)
        return results

    loaded.restore()
    expected, moments = zip(*((call(), Moment(model)) for call in calls), strict=True)
    state.running = running = moments[0]
    moving = list(dict.fromkeys(path for moment in moments[1:] for path in running.changes(moment)))
    changed = list(dict.fromkeys([*loaded.changes(running), *moving]))
    others = {}
    for size, call in resized.items() if changed else ():
        loaded.restore()
        call()
        others[size] = Moment(model)

    for attribute in dict.fromkeys(path[:2] for path in changed):
        forms = _forms(running, attribute)
        grows = any(_forms(moment, attribute) != forms for moment in moments[1:])
        sizes = [size for size, moment in others.items() if _forms(moment, attribute) != forms]
        moves = any(path[:2] == attribute for path in moving)
        # What moves and keeps its form is taken for a state. The graph will show whether anything reads it.
        if (grows or sizes or not moves) and _agree(lambda: history({*state.ignored, attribute}), expected):  # noqa: B023
            state.ignored.add(attribute)
        elif grows or sizes:
            raise DeploykitError(_unfit(loaded.variables.name(attribute), None if grows else sizes[0]))
        else:
            values = running.under(attribute)
            state.attributes.add(attribute)
            varying = [x for x in values if x in moving or (x in changed and isinstance(values[x], Tensor | float))]
            state.add([x for x in varying if isinstance(values[x], (Tensor, *_NUMBERS))], taken)

    def from_first_values() -> None:
        state.put([torch.from_numpy(array) for array in state.first_values().values()])

    state.marks_start = bool(state.attributes) and not _agree(lambda: history(start=from_first_values), expected)
    loaded.restore()


def _unfit(name: str, size: str | None) -> str:
    if size:
        return f"the state that it keeps in `{name}` has the run-time size {size}. Make {size} a number in [shape]."
    return (
        f"the state that it keeps in `{name}` changes its size from call to call. "
        "Start it at its full size, with zeros, and drop as much as each call adds."
    )


def _agree(run: Callable[[], list[Results]], expected: Sequence[Results]) -> bool:
    try:
        return all(map(are_close, run(), expected))
    except Exception:  # the user's code, from attributes that it has never seen
        return False


def are_close(one: Results, other: Results) -> bool:
    return len(one) == len(other) and all(
        a.shape == b.shape and np.allclose(a, b, rtol=1e-5, atol=1e-7, equal_nan=True)
        for a, b in zip(one, other, strict=True)
    )


def _forms(moment: Moment, attribute: Path) -> dict[Path, Any]:
    def form(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.shape, value.dtype
        return type(value) if isinstance(value, _NUMBERS) else value if isinstance(value, str | None) else id(value)

    return {path: form(value) for path, value in moment.under(attribute).items()}


def _copy(path: Path, value: Any) -> Any:
    """PyTorch's own layers leave their weights alone."""
    is_weight = isinstance(value, nn.Parameter) and type(path[0]).__module__.startswith("torch.nn.")
    is_plain = isinstance(value, Tensor) and value.layout == torch.strided and not nn.parameter.is_lazy(value)
    return value.detach().clone() if is_plain and not is_weight else value


def _are_equal(a: Any, b: Any) -> bool:
    if a is b or not isinstance(a, Tensor) or not isinstance(b, Tensor):
        return is_same(a, b)
    return a.shape == b.shape and a.dtype == b.dtype and bool(((a == b) | (a != a) & (b != b)).all())


def _broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    return all(m in (1, n) for m, n in zip(shape[::-1], to[::-1], strict=False))


def _array(value: Any) -> np.ndarray:
    tensor = torch.as_tensor(value)
    return (tensor.float() if tensor.is_floating_point() else tensor).detach().numpy()
