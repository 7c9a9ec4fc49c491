"""One capture in progress, and the markers that it leaves in torch.export's program."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from enum import Enum
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from deploykit.frontends.pytorch.capture.tracing.constants import Constants, leaves
from deploykit.frontends.pytorch.capture.tracing.findings import Findings, Precaution, Refused
from deploykit.frontends.pytorch.capture.tracing.origins import Origins
from deploykit.frontends.pytorch.capture.tracing.sizes import WIDEST, Sizes, ceiling
from deploykit.frontends.pytorch.events import (
    Bind,
    Constant,
    Event,
    Folded,
    Handle,
    MayAlias,
    Number,
    Place,
    Receive,
    Region,
    Send,
    Unavailable,
    Window,
)
from deploykit.frontends.pytorch.internals import declare_nonnegative, is_traced, new_symbol, record_directly
from deploykit.frontends.pytorch.tables import attributes_of, contents_of
from deploykit.frontends.pytorch.user_code import is_users, is_written_by_user, quoted_line
from deploykit.frontends.pytorch.variables import SYMBOLIC, Snapshot, variables_of
from deploykit.frontends.pytorch.watching import watching
from deploykit.symbolic.dims import UNBOUNDED, Dim, minima_in

Form = tuple[Sequence[Any], torch.dtype]  # a tensor's shape and type
NUMBERS = (bool, int, float, *SYMBOLIC)
SHARED_ITEM = (
    "writes into an item of a list of dynamic length, which another variable or list may hold too. "
    "Replace the whole item, as in `spans[-1] = (start, end)`."
)
_current: ContextVar["Recording"] = ContextVar("recording")


class Construct:
    """A rolled loop, a traced branch or a `try`, while the code is inside it."""

    def __init__(self) -> None:
        self.recording, self.line = recording(), users_line()
        self.scopes = list(self.recording.scopes)
        self.outer_symbols = self.recording.sizes.free
        self.start: Snapshot | None = None  # the variables as its present side or iteration found them

    def narrowed(self, condition: Dim) -> Dim:
        """With what is known of it in here."""
        return condition

    def is_outer(self, number: Any) -> bool:
        """Whether it is known outside."""
        return not isinstance(number, SYMBOLIC) or number.node.expr.free_symbols <= self.outer_symbols

    def inner_symbols(self, *sizes: Dim) -> set[Any]:
        return self.recording.sizes.newer(self.outer_symbols, *sizes)


class Recording:
    def __init__(self, findings: Findings, keeps_float64: bool) -> None:
        self.findings = findings
        self.keeps_float64 = keeps_float64  # as `doubles` explains
        self.sizes = Sizes()
        self.events: list[list[tuple[Event, int]]] = []  # those of each marker, with how many operands each has
        self.main = self.region = Region()
        self.modules: dict[nn.Module, str] = {}  # with their names
        self.module = ""  # the one that is running
        self.last_line = ""  # of the user's code, at which an operator was recorded
        self.script_line = ""  # where TorchScript is, while it runs
        self.in_operator = False  # whether PyTorch is working out an operator's result, so that no marker can be left
        self.names: dict[int, str] = {}  # of the model's tensors, by id
        self.open: list[Construct] = []
        # For each `with` or `finally` that is running: how many of those were open, and whether it may catch errors.
        self.cleanups: list[tuple[int, bool]] = []
        self.roots: list[tuple[str, Any]] = []  # from which all that outlives a call can be reached
        self.scopes: list[Any] = []  # for each function that is running, one that closes over its variables
        self.has_choices = False
        self.failed: Tensor | None = None  # whether a check has failed, once there is one
        self.dimensions: dict[Any, str] = {}  # the name of each dynamic dimension, by PyTorch's symbol
        self.streamed: set[Any] = set()  # the symbol of the length that a stream never sees whole
        self.unchecked: list[str] = []  # the lines of the checks that a stream cannot make
        self.origins = Origins()
        self.assigned: dict[str, set[tuple[type, bool]]] = defaultdict(set)  # by name: a class, and whether to itself
        self.doubts: list[tuple[str, str]] = []  # each line where the graph may depart from PyTorch, and why
        self.constants = Constants(self.sizes)
        self.gathering: list[Any] = []  # the results so far of each comprehension that is running
        self.walked: list[tuple[str, Any]] = []  # the lists that each line has taken the items of
        # By an iterator's id: tests of whether anything has changed that its items, made early, may depend on.
        self.made_early: dict[int, tuple[Any, list[Callable[[], bool]]]] = {}
        self.undoing = ExitStack()
        self.copies: list[tuple[Any, Any, str]] = []
        self.replaced: list[tuple[Any, Any, str]] = []  # the containers that a line has put copies in place of
        self._snapshots = WeakSet[Snapshot]()
        self._stand_ins: dict[int, tuple[Tensor, Tensor]] = {}
        self._place: Place | None = None
        self._waiting: list[tuple[Event, list[Tensor]]] = []

    @contextmanager
    def active(self) -> Iterator[None]:
        with self.undoing:
            self.undoing.callback(_current.reset, _current.set(self))
            yield

    def add_module(self, module: nn.Module, name: str, forward: Any) -> None:
        """Until the capture ends, `forward` stands in for its own."""
        self.modules[module] = name
        attributes = attributes_of(module)
        for key, value in attributes.items():
            if isinstance(value, Tensor):
                self.names.setdefault(id(value), f"{name}.{key}".lstrip("."))
        forward.stands_for = vars(module).get("forward")
        self.undoing.enter_context(attributes.overlaid(forward=forward))

    def add_roots(self, roots: Sequence[tuple[str, Any]]) -> None:
        """Nothing has changed them yet, so they belong in the earlier snapshots as they are."""
        self.roots += roots
        for snapshot in self._snapshots:
            snapshot.include(roots)

    def note_copy(self, container: Any, cause: str) -> None:
        """It stands for another container, or another for it. So a change to it is refused, for that cause."""
        self.copies.append((container, contents_of(container), cause))

    def note_replaced(self, container: Any, line: str) -> None:
        """No variable holds it any more, but Python may, in the middle of `self.items.append(self.step(x))`."""
        self.replaced.append((container, contents_of(container), line))

    def is_copy(self, value: Any) -> bool:
        return any(value is container for container, _, _ in self.copies)

    def check_copies(self) -> None:
        for container, contents, cause in self.copies:
            if _has_changed(container, contents):
                raise refusal(cause)
        for container, contents, line in self.replaced:
            if _has_changed(container, contents):
                cause = "may replace an object that its caller is about to change. Call it in a statement of its own."
                raise refusal(cause, line)

    def snapshot(self, scopes: Sequence[Any], ignored: Sequence[int] = ()) -> Snapshot:
        self.check_copies()
        cells = [cell for scope in scopes for cell in variables_of(scope)]
        with watching(None):
            self._snapshots.add(snapshot := Snapshot([*self.roots, *cells], ignored))
        if self.findings.changes_items and any(self._has_other_names(x, snapshot) for x in snapshot.list_items()):
            raise refusal(SHARED_ITEM, self.findings.changes_items)
        return snapshot

    def without_effects(self, function: Callable[[], Any], cause: str, line: str | None = None) -> Any:
        """For code that runs here more often than Python would run it."""
        has_changed, result = self.watch(lambda: self.snapshot(self.scopes)), function()
        if has_changed():
            raise refusal(cause, line)
        return result

    def watch(self, take_snapshot: Callable[[], Snapshot]) -> Callable[[], bool]:
        """Gives a test of whether any of that has changed since now. Iterators may move on."""
        before, writes = take_snapshot(), self.constants.writes.copy()

        def has_changed() -> bool:
            after = take_snapshot()
            written = (self.constants.writes - writes).keys() & {self.constants.key(x) for _, x in before.tensors()}
            changed = [*(before.objects[path[0]] for path in before.differences(after)), *before.altered(after)]
            return bool(written) or not all(isinstance(x, Iterator) for x in changed)

        return has_changed

    def _has_other_names(self, item: Any, snapshot: Snapshot) -> bool:
        return not snapshot.is_owned(item) or id(item) in self.origins.read_items

    @contextmanager
    def scope(self, closure: Any) -> Iterator[None]:
        depth, gathering = len(self.scopes), len(self.gathering)
        self.scopes.append(closure)
        try:
            yield
        finally:
            del self.scopes[depth:], self.gathering[gathering:]  # an error may have left a comprehension

    @contextmanager
    def inside(self, region: Region) -> Iterator[None]:
        """A region may be entered again later, to add to its end."""
        outer, self.region, older = self.region, region, len(self.replaced)
        try:
            yield
        finally:
            self.region = outer
            del self.replaced[older:]

    def locate(self) -> None:
        """Call this before an operator is recorded."""
        self._note_place()
        if self._waiting:
            self._leave_marker([])

    def mark(self, event: Event, operands: Sequence[Tensor] = (), results: Sequence[Form] = ()) -> list[Tensor]:
        """An event with no results waits to share the next marker."""
        for operand in operands:
            self.origins.note_read(operand)
        operands = [self.stand_in(operand) for operand in operands]
        self._note_place()
        self._waiting.append((event, operands))
        made = self._leave_marker(results) if results else []
        if isinstance(event, Window):
            self.constants.note_view(made[0], operands[0])
            if id(operands[0]) in self.origins.untyped:
                self.origins.untyped[id(made[0])] = made[0], self.origins.untyped[id(operands[0])][1]
        return made

    def _note_place(self) -> None:
        if (place := Place(self.region, self.module, users_line())) != self._place:
            self._place, self.last_line = place, place.line or self.last_line
            self._waiting.append((place, []))

    def _leave_marker(self, results: Sequence[Form]) -> list[Tensor]:
        waiting, self._waiting = self._waiting, []
        self.events.append([(event, len(operands)) for event, operands in waiting])
        with self.operator(), watching(None):
            return record_directly(MARK, len(self.events) - 1, [x for _, some in waiting for x in some], results)

    @contextmanager
    def operator(self) -> Iterator[None]:
        outer, self.in_operator = self.in_operator, True
        try:
            yield
        finally:
            self.in_operator = outer

    def stand_in(self, tensor: Tensor) -> Tensor:
        """torch.export never sees the model's own tensors, since it would run in-place operators on them."""
        if is_traced(tensor):
            return tensor
        if id(tensor) not in self._stand_ins:
            event = Constant(tensor, self.names.get(id(tensor), "constant"))
            self._stand_ins[id(tensor)] = tensor, (result := self.mark(event, results=[form(tensor)])[0])
            self.constants.note(Tensor.detach, (tensor,), {}, result)
            self.constants.note_view(result, tensor)
        return self._stand_ins[id(tensor)][1]

    def takes(self, precaution: Precaution) -> bool:
        return precaution in self.findings.precautions

    def suggest(self, precaution: Precaution, if_so: bool = True) -> None:
        self.findings.might_help |= {precaution} if if_so else set()

    def folded(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Its result for the values of tensors that are known, and that no write through another name may change."""
        self.mark(Folded(), [x for x in leaves((args, kwargs)) if isinstance(x, Tensor)])
        return self.constants.call(function, *args, **kwargs)

    def may_alias(self, copy: Tensor, *originals: Any) -> Tensor:
        """In PyTorch the copy may be one of the others, or a view of it.

        A write to one must not go unseen by another.
        """
        if tensors := [x for x in originals if isinstance(x, Tensor) and x is not copy]:
            self.mark(MayAlias(), [copy, *tensors])
        return copy

    def send(self, value: Any) -> Handle:
        self.origins.passes_on_computed |= id(value) in self.origins.computed
        if id(value) in self.origins.untyped:
            value = self.unavailable(self.origins.untyped[id(value)][1], form(value))
        self.mark(Send(handle := Handle()), [boxed(value)])
        return handle

    def receive(self, handle: Handle, of: Form) -> Tensor:
        (tensor,) = self.mark(Receive(handle), results=[of])
        self.origins.received[id(tensor)] = tensor
        return tensor

    def unavailable(self, reason: str, of: Form) -> Tensor:
        return self.mark(Unavailable(reason), results=[of])[0]

    def item(self, tensor: Tensor, least: int = -WIDEST, most: Dim = WIDEST) -> Any:
        with self.operator():
            number = new_symbol(self.stand_in(tensor))
        if not isinstance(number, SYMBOLIC):
            return number
        self.sizes.data |= number.node.expr.free_symbols
        self.sizes.declare(number, *((0, 1) if isinstance(number, torch.SymBool) else (least, most)))
        if isinstance(number, torch.SymInt) and least >= 0:
            declare_nonnegative(number)
        self.mark(Bind(number), [tensor])
        return number

    def named(self, size: Dim) -> Dim:
        """A new symbol in place of minima of minima of data, whose bounds would take ever longer to work out."""
        sizes = self.sizes
        if minima_in(size) < 2 or not sizes.data_in(size):
            return size
        least, most = sizes.bounds(size)
        if least == most:
            return least
        upper = most if most < UNBOUNDED else ceiling(size, sizes.data_in)
        symbol: Any = sizes.dim(self.item(boxed(sizes.number(size)), max(least, -WIDEST), upper))
        sizes.definitions[symbol] = size
        return symbol

    def receive_size(self, handle: Handle, least: int = 0, most: Dim = UNBOUNDED) -> Any:
        """A new dynamic dimension."""
        size = self.item(self.receive(handle, ((), torch.int64)), least, most)
        self.sizes.data -= size.node.expr.free_symbols
        return size


def _has_changed(container: Any, contents: dict[Any, Any]) -> bool:
    now = contents_of(container) or {}
    return now.keys() != contents.keys() or any(now[key] is not item for key, item in contents.items())


def recording() -> Recording:
    return _current.get()


def fits_a_tensor(value: Any) -> bool:
    """Whether it is one, or a number. A member of an `IntEnum` is more than its number."""
    return isinstance(value, (Tensor, *NUMBERS)) and not isinstance(value, Enum) and not is_huge(value)


def is_huge(value: Any) -> bool:
    """Such as `sys.maxsize` for "never". It stays a case of its own, so that no sum with it wraps around unseen."""
    return isinstance(value, int) and abs(value) >= WIDEST - 1


def form(value: Any) -> Form:
    """Of a tensor, or of the tensor that holds a Python number."""
    if isinstance(value, Tensor):
        return tuple(value.shape), value.dtype
    if isinstance(value, bool | torch.SymBool):
        return (), torch.bool
    return (), torch.int64 if isinstance(value, int | torch.SymInt) else torch.float64


def as_tensor(value: Any) -> Tensor:
    """As `torch.as_tensor` makes it."""
    if isinstance(value, Tensor):
        return value
    return torch.scalar_tensor(value, dtype=torch.float32 if form(value)[1] == torch.float64 else form(value)[1])


def boxed(value: Any, dtype: torch.dtype | None = None) -> Tensor:
    """A tensor from which `item` gives back the very number, or that number in another of Python's types."""
    if isinstance(value, Tensor):
        return value if dtype in (None, value.dtype) else value.to(dtype)
    current, dtype = recording(), dtype or form(value)[1]
    if not isinstance(value, NUMBERS):
        raise refusal(f"needs a tensor or a number, where it has {described(value)}. Give it zeros in that case.")
    if isinstance(value, SYMBOLIC):
        current.sizes.dim(value)
        current.origins.passes_on_computed |= isinstance(value, torch.SymFloat) and dtype == torch.float32
        return current.mark(Number(value.node.expr), results=[((), dtype)])[0]
    (tensor,) = current.mark(Number(value), results=[((), dtype)])
    current.constants.note(torch.scalar_tensor, (value,), {"dtype": dtype}, tensor)
    return tensor


def described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of rank {value.dim()}"
    is_own = type(value).__module__.startswith("deploykit.")
    return repr(value) if value is None or isinstance(value, str) or is_own else f"a {type(value).__name__}"


def users_line() -> str:
    """The innermost line of the user's code that is running."""
    frame: Any = sys._getframe(1)
    while frame and not is_written_by_user(frame.f_code) and frame.f_code.co_name != "_captured_forward":
        frame = frame.f_back
    is_found = frame and is_users(frame.f_code.co_filename)
    return quoted_line(frame.f_code.co_filename, frame.f_lineno) if is_found else recording().script_line


def refusal(cause: str, line: str | None = None) -> Refused:
    return Refused(f"{line or users_line() or recording().last_line or 'it'} {cause}")


torch.library.define("deploykit::mark", "(int event, Tensor[] operands) -> Tensor[]", tags=[torch.Tag.flexible_layout])
MARK = torch.fx.node.has_side_effect(torch.ops.deploykit.mark.default)
