"""One capture in progress, and the markers that it leaves in torch.export's program."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from deploykit.frontends.pytorch.capture.constants import Constants, is_traced
from deploykit.frontends.pytorch.capture.sizes import SYMBOLIC, Sizes
from deploykit.frontends.pytorch.events import Bind, Constant, Event, Handle, Place, Receive, Region, Send
from deploykit.frontends.pytorch.user_code import is_users, quoted_line
from deploykit.frontends.pytorch.variables import Variables, attributes_of
from deploykit.symbolic.dims import UNBOUNDED, Dim

Form = tuple[Sequence[Any], torch.dtype]  # a tensor's shape and type
NUMBERS = (bool, int, float, *SYMBOLIC)
_DTYPES = list(dict.fromkeys(value for value in vars(torch).values() if isinstance(value, torch.dtype)))
_current: ContextVar["Recording"] = ContextVar("recording")


class Refused(BaseException):
    """Python that has no form in a graph. The message starts with its line. No `except Exception` may stop this."""


class Again(BaseException):
    """The capture must start over, with what it has added to its `Choices`."""


@dataclass
class Choices:
    """What earlier attempts at a capture have learned about its loops, which go by their lines."""

    rolled: set[str] = field(default_factory=set)  # they start on plain values, but must be rolled
    unrolled: set[str] = field(default_factory=set)
    filled_once: set[str] = field(default_factory=set)  # a list that their first trip fills may not go on growing
    rolls_fixed_lengths: bool = True
    has_rolled_fixed_length: bool = False


class Recording:
    def __init__(self, choices: Choices) -> None:
        self.choices = choices
        self.sizes = Sizes()
        self.events: list[Event] = []
        self.main = self.region = Region()
        self.modules: dict[nn.Module, str] = {}  # with their names
        self.module = ""  # the one that is running
        self.line_that_pinned = ""  # the first at which PyTorch took a run-time size for the example's
        self.script_line = ""  # where TorchScript is, while it runs
        self.names: dict[int, str] = {}  # of the model's tensors, by id
        self.open: list[Any] = []  # the rolled loops and traced branches that the code is inside
        # Each concatenation's parts and axis, and how often each tensor has been read, by id.
        self.concatenations: dict[int, tuple[Tensor, list[Tensor], int]] = {}
        self.reads: dict[int, int] = {}
        self.constants = Constants()
        self.gathering: list[list[Any]] = []  # the results so far of each comprehension that is running
        self._stand_ins: dict[int, tuple[Tensor, Tensor]] = {}
        self._place: Place | None = None
        self._undoing = ExitStack()

    @contextmanager
    def active(self) -> Iterator[None]:
        with self._undoing:
            self._undoing.callback(_current.reset, _current.set(self))
            yield

    def add_module(self, module: nn.Module, name: str, forward: Any) -> None:
        """Until the capture ends, `forward` stands in for its own, and whatever is assigned to it is temporary."""
        self.modules[module] = name
        attributes = attributes_of(module)
        for key, value in attributes.items():
            if isinstance(value, Tensor):
                self.names.setdefault(id(value), f"{name}.{key}".lstrip("."))
        self._undoing.enter_context(attributes.overlaid(forward=forward))
        self._undoing.callback(Variables({module: name}).snapshot().restore)

    @contextmanager
    def inside(self, region: Region) -> Iterator[None]:
        """A region may be entered again later, to add to its end."""
        outer, self.region = self.region, region
        yield
        self.region = outer

    @property
    def last_line(self) -> str:
        return self._place.line if self._place else ""

    def locate(self) -> None:
        """Call this before an operator is recorded."""
        place = Place(self.region, self.module, users_line())
        if place != self._place:
            if self._place and not self.line_that_pinned and self.sizes.is_any_pinned():
                self.line_that_pinned = self._place.line
            self._place = place
            self.mark(place)

    def mark(self, event: Event, operands: Sequence[Tensor] = (), results: Sequence[Form] = ()) -> list[Tensor]:
        self.locate()
        for operand in operands:
            self.note_read(operand)
        operands = [self.stand_in(operand) for operand in operands]
        self.events.append(event)
        sizes = [size for shape, _ in results for size in shape]
        ranks, dtypes = [len(shape) for shape, _ in results], [_DTYPES.index(dtype) for _, dtype in results]
        return MARK(len(self.events) - 1, operands, sizes, ranks, dtypes)

    def stand_in(self, tensor: Tensor) -> Tensor:
        """torch.export never sees the model's own tensors, since it would run in-place operators on them."""
        if is_traced(tensor):
            return tensor
        if id(tensor) not in self._stand_ins:
            event = Constant(tensor, self.names.get(id(tensor), "constant"))
            self._stand_ins[id(tensor)] = tensor, (result := self.mark(event, results=[form(tensor)])[0])
            self.constants.note(Tensor.detach, (tensor,), {}, result)
        return self._stand_ins[id(tensor)][1]

    def is_stand_in(self, value: Any, tensor: Any) -> bool:
        return id(tensor) in self._stand_ins and value is self._stand_ins[id(tensor)][1]

    def note_read(self, tensor: Any) -> None:
        if id(tensor) in self.reads:
            self.reads[id(tensor)] += 1

    def send(self, value: Any) -> Handle:
        self.mark(Send(handle := Handle()), [as_tensor(value)])
        return handle

    def receive(self, handle: Handle, of: Form) -> Tensor:
        return self.mark(Receive(handle), results=[of])[0]

    def item(self, tensor: Tensor) -> Any:
        self.locate()
        number = torch.ops.aten.item(self.stand_in(tensor))
        if isinstance(number, SYMBOLIC):
            self.mark(Bind(number), [tensor])
            self.sizes.dim(number)
        return number

    def receive_size(self, handle: Handle, least: int = 0, most: Dim = UNBOUNDED) -> Any:
        """A new run-time size."""
        size = torch.ops.aten.item(tensor := self.receive(handle, ((), torch.int64)))
        self.sizes.declare(size, least, most)
        self.mark(Bind(size), [tensor])
        torch._check(size >= max(least, 0))
        return size


def recording() -> Recording:
    return _current.get()


def form(value: Any) -> Form:
    """Of a tensor, or of the tensor that would hold a number."""
    if isinstance(value, Tensor):
        return tuple(value.shape), value.dtype
    if isinstance(value, bool | torch.SymBool):
        return (), torch.bool
    return (), torch.int64 if isinstance(value, int | torch.SymInt) else torch.float32


def as_tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else torch.scalar_tensor(value, dtype=form(value)[1])


def users_line() -> str:
    """The innermost line of the user's code that is running."""
    frame: Any = sys._getframe(1)
    while frame and not is_users(frame.f_code.co_filename) and frame.f_code.co_name != "_captured_forward":
        frame = frame.f_back
    is_found = frame and is_users(frame.f_code.co_filename)
    return quoted_line(frame.f_code.co_filename, frame.f_lineno) if is_found else recording().script_line


def refusal(cause: str, line: str | None = None) -> Refused:
    return Refused(f"{line or users_line() or 'it'} {cause}")


def _empty_results(event: int, operands: Any, sizes: list[Any], ranks: list[int], dtypes: list[int]) -> list[Tensor]:
    rest = iter(sizes)
    shapes = [[next(rest) for _ in range(rank)] for rank in ranks]
    return [torch.empty(shape, dtype=_DTYPES[dtype]) for shape, dtype in zip(shapes, dtypes, strict=True)]


torch.library.define(
    "deploykit::mark",
    "(int event, Tensor[] operands, SymInt[] sizes, int[] ranks, int[] dtypes) -> Tensor[]",
    tags=[torch.Tag.nondeterministic_seeded],  # so that it is never folded into a constant
)
torch.library.register_fake("deploykit::mark", _empty_results)
torch.library.impl("deploykit::mark", "default", _empty_results)
MARK = torch.fx.node.has_side_effect(torch.ops.deploykit.mark.default)
