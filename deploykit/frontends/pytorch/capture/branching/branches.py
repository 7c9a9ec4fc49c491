"""An `if` on a dynamic dimension or a tensor's value. Both sides run, and what they leave different is merged.

A side that raises an error becomes a check, which gives the call an error status. If a `try` of the model's catches the
error, it is kept in a variable of that `try`, and all that is left of its body runs under one more branch.
"""

import ast
import dis
import inspect
import re
import sys
import textwrap
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from traceback import walk_stack
from typing import Any, Literal, Self

import torch

from deploykit.frontends.pytorch.capture.branching.merging import Merge, Side
from deploykit.frontends.pytorch.capture.rewriting.following import is_rewritten
from deploykit.frontends.pytorch.capture.tracing.conditions import require_that, truth
from deploykit.frontends.pytorch.capture.tracing.recording import Construct, recording, refusal
from deploykit.frontends.pytorch.capture.values.choices import cases_of, give_up_altered, narrowed
from deploykit.frontends.pytorch.events import Branch, Region
from deploykit.frontends.pytorch.user_code import is_users, quoted_line, users_frames
from deploykit.frontends.pytorch.variables import Snapshot
from deploykit.frontends.pytorch.watching import watching

_TORCH, _CAPTURE = Path(torch.__file__).parent, Path(__file__).parents[1]
_DEVICES = {_TORCH / name for name in ("cuda", "mps", "xpu")}  # they fail where the device is absent
_NOTHING = nullcontext()
_STAND_INS = re.compile(r"DataDependent|'(Sym(Int|Float|Bool)|SymbolicList|Choice|Undefined|Once|Range|Array)'")


class Decided:
    def __init__(self, taken: bool) -> None:
        self._taken = taken

    def then(self) -> bool:
        return self._taken

    def otherwise(self) -> bool:
        return not self._taken

    def merge(self) -> None:
        pass

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: Any) -> Literal[False]:
        return False


class _Pending(Exception):
    """Leaves code that cannot run, since an error is surely on its way to a `try`."""


class Traced(Construct):
    """Call `then` and `otherwise`, each inside a `with` of this that also runs the side. Then call `merge`."""

    start: Snapshot

    def __init__(self, condition: torch.SymBool, forced: bool = False) -> None:
        super().__init__()
        self.is_remainder = False  # of a `try`, so that it ends when the construct around it does
        self._condition, self._forced = condition, forced
        self._event = Branch(self.recording.send(condition))
        self._outer, self._assumed = self.recording.region, self.recording.sizes.assumed
        self._ends: list[Side | BaseException] = []
        self._older_copies, self._copies = len(self.recording.copies), list[Any]()
        self._older_replaced = len(self.recording.replaced)

    def then(self) -> bool:
        self.start = self.recording.snapshot(self.scopes)
        self._enter(self._event.then, self._condition.node.expr)
        return True

    def otherwise(self) -> bool:
        if not self._ends:  # Python allows only so many nested blocks, so the innermost sides have no `with`
            self.__exit__(None, None, None)
        self.start.restore()
        self._enter(self._event.otherwise, ~self._condition.node.expr)
        return True

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        return self.end_side(end_remainders(error))

    def end_side(self, error: BaseException | None) -> bool:
        """False for an error that is not the model's."""
        current = self.recording
        if error is not None and not (is_models_own(error) and current.open[-1] is self):
            return False
        if error is not None and not isinstance(error, _Pending) and not _hand_to_a_try(error):
            self._ends.append(error)
        else:
            variables = current.snapshot(self.scopes)
            if give_up_altered(self.start, variables, self.line):
                variables = current.snapshot(self.scopes)
            self._ends.append(Side(current.region, current.sizes.assumed, variables))
            self._copies += [x for x in current.copies[self._older_copies :] if id(x[0]) in variables.objects]
        # The other side may change what this one has copied.
        del current.copies[self._older_copies :], current.replaced[self._older_replaced :]
        current.open.remove(self)
        current.region, current.sizes.assumed = self._outer, self._assumed
        return True

    def merge(self) -> None:
        if not self._ends[1:]:
            self.__exit__(None, None, None)
        then, otherwise = self._ends
        if isinstance(then, Side) and isinstance(otherwise, Side):
            self.recording.mark(self._event)
            with watching(None):
                Merge(self, self._event, self._condition, (then, otherwise), self._forced).apply(self.start)
        elif isinstance(then, Side):
            self._survive(then, self._condition.node.expr)
        elif isinstance(otherwise, Side):
            self._survive(otherwise, ~self._condition.node.expr)
        else:
            raise otherwise
        self.recording.copies += self._copies
        if not self.is_remainder:
            _guard_remainder()

    def _enter(self, region: Region, condition: Any) -> None:
        self.recording.open.append(self)
        self.recording.region = region
        self.recording.sizes.assume_that(condition)

    def _survive(self, side: Side, condition: Any) -> None:
        side.variables.restore()
        require_that(condition, self.line)
        side.region.inlined_in, self.recording.sizes.assumed = self._outer, side.assumed


class Attempt(Construct):
    """The body of a `try`. Afterwards `caught` says whether each of its handlers is to run."""

    def __init__(self, *handlers: Callable[[], Any]) -> None:
        self._handlers, self._frame = handlers, sys._getframe(1)
        error: Any = None

        def assign(value: Any) -> None:
            nonlocal error
            error = value

        self.assign, self._read = assign, lambda: error
        self._scope = recording().scope(self._read)

    @property
    def error(self) -> Any:
        return narrowed(self._read())

    @property
    def is_paused(self) -> bool:
        """At a `yield`. It does not catch what the code that takes the item raises."""
        return not any(frame is self._frame for frame, _ in walk_stack(sys._getframe()))

    def __enter__(self) -> Self:
        self._scope.__enter__()
        super().__init__()
        self.recording.open.append(self)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        error = end_remainders(error)
        self._scope.__exit__(None, None, None)
        if error is not None and not isinstance(error, Exception):
            return False
        is_caught = error is not None and self.handler_of(error) is not None
        is_aimed_at = is_caught and self.handler_of(error) != self.handler_of(Exception())
        if is_caught and (self.recording.open[-1] is not self or not _is_genuine(error, is_aimed_at)):
            raise refusal("catches an error that the capture may have caused. Test with `if`.", self.line) from error
        self.recording.open.remove(self)
        if is_caught:
            self.assign(error)
        elif error is not None and not (isinstance(error, _Pending) and self.is_running() is not True):
            return False
        _guard_remainder()
        return True

    def handler_of(self, error: Any) -> int | None:
        is_real = isinstance(error, Exception) and not isinstance(error, _Pending)
        return next((n for n, kinds in enumerate(self._handlers) if is_real and isinstance(error, kinds())), None)

    def caught(self, handler: int) -> Any:
        return self._holds(lambda error: self.handler_of(error) == handler)

    def is_running(self) -> Any:
        return self._holds(lambda error: error is None)

    def _holds(self, test: Callable[[Any], bool]) -> Any:
        holds: Any = False
        for condition, error in cases_of(self._read()):
            holds = (condition if holds is False else holds | condition) if test(error) else holds
        return truth(holds)


def branch(test: Any, forced: bool = False) -> Decided | Traced:
    condition = truth(test)
    return Decided(condition) if isinstance(condition, bool) else Traced(condition, forced)


def choose(test: Any, then: Callable[[], Any], otherwise: Callable[[], Any], forced: bool = False) -> Any:
    """`then() if test else otherwise()`"""
    if isinstance(condition := truth(test), bool):
        return then() if condition else otherwise()
    value = None
    with recording().scope(lambda: value):
        sides = Traced(condition, forced)
        with sides:
            sides.then()
            value = then()
        with sides:
            sides.otherwise()
            value = otherwise()
        sides.merge()
    return value


def models_own(error: Exception) -> Exception:
    """Mark an error as one that the model would raise in PyTorch too."""
    error.is_models_own = True  # type: ignore[attr-defined]
    return error


def raise_unless(condition: Any, error: Exception) -> None:
    """An error of Python's own, such as that of an index past a list's end."""

    def fail() -> None:
        raise models_own(error)

    choose(condition, lambda: None, fail)


@contextmanager
def cleaned_up(manager: AbstractContextManager[Any] = _NOTHING) -> Iterator[Any]:
    """The body of a `with` or a `finally`, whose last step an error that is handed to a `try` would skip."""
    with manager as entered:
        (current := recording()).cleanups.append((len(current.open), _may_swallow(manager)))
        try:
            yield entered
        finally:
            current.cleanups.pop()


def _may_swallow(manager: Any) -> bool:
    """Whether it is the user's, and has an `except` or returns something from its `__exit__`."""
    generator = getattr(manager, "gen", None)
    code = getattr(generator, "gi_code", None) or getattr(type(manager).__exit__, "__code__", None)
    if code is None or not is_users(code.co_filename):
        return False
    tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    if generator:
        return any(isinstance(x, ast.ExceptHandler) and not isinstance(x.body[-1], ast.Raise) for x in ast.walk(tree))
    return any(isinstance(x, ast.Return) and getattr(x.value, "value", x.value) for x in ast.walk(tree))


def refuse_if_awaited(*kinds: type[Exception]) -> None:
    """Of an error inside PyTorch, which the library can only report. A handler of all errors is not meant for it."""
    for attempt in (x for x in recording().open if isinstance(x, Attempt)):
        if attempt.handler_of(Exception()) is None and any(attempt.handler_of(kind()) is not None for kind in kinds):
            raise refusal("may fail inside PyTorch, and a `try` waits for that. Test the size or the index with `if`.")


def is_in_try() -> bool:
    return any(isinstance(construct, Attempt) for construct in recording().open)


def is_models_own(error: BaseException) -> bool:
    """Whether a `raise` or an `assert` in the user's code made it, or Python did, of a None or a zero there."""
    if isinstance(error, _Pending) or hasattr(error, "is_models_own"):
        return True
    last = _last_frame(error)
    code = last.tb_frame.f_code
    is_pythons = isinstance(error, ZeroDivisionError) or (isinstance(error, TypeError) and "'NoneType'" in str(error))
    is_raised = code.co_code[last.tb_lasti] == dis.opmap["RAISE_VARARGS"]
    return (is_users(code.co_filename) or is_rewritten(code)) and (is_pythons or is_raised)


def end_remainders(error: BaseException | None) -> BaseException | None:
    """Close the branches that guard what was left of the innermost construct. Gives the error if that still stands."""
    current = recording()
    while current.open and isinstance(top := current.open[-1], Traced) and top.is_remainder:
        if not top.end_side(error):
            break
        error = None
        top.otherwise()
        top.end_side(None)
        top.merge()
    return error


def _hand_to_a_try(error: BaseException) -> bool:
    crosses_a_loop, current = False, recording()
    for depth, construct in reversed(list(enumerate(current.open))):
        if isinstance(construct, Attempt) and construct.handler_of(error) is not None and not construct.is_paused:
            if crosses_a_loop:
                raise refusal("catches an error from inside a run-time loop. Leave it with `break`.", construct.line)
            if any(depth < inside for inside, _ in current.cleanups):
                raise refusal("catches an error that passes a `finally` or a `with`. Test with `if`.", construct.line)
            construct.assign(error)
            return True
        crosses_a_loop |= hasattr(construct, "index")
    if any(may_swallow for _, may_swallow in current.cleanups):
        raise refusal("raises an error inside a `with` that may catch it. Use `try` and `except`.", _line_of(error))
    return False


def _guard_remainder() -> None:
    """What follows runs only if no error is on its way to a `try`."""
    current = recording()
    for attempt in [construct for construct in current.open if isinstance(construct, Attempt)]:
        if (is_running := attempt.is_running()) is False:
            raise _Pending
        if is_running is not True:
            scopes, remainder = current.open[-1].scopes, Traced(is_running)
            remainder.scopes, remainder.is_remainder = scopes, True
            remainder.then()


def is_of_a_stand_in(error: BaseException) -> bool:
    """Whether Python or PyTorch complains of something that the capture has put in a value's place."""
    return bool(_STAND_INS.search(f"{type(error).__name__} {error}"))


def _is_genuine(error: Any, is_aimed_at: bool) -> bool:
    """Whether PyTorch would raise it with real tensors too. A handler of all errors would hide a stand-in's own."""
    if is_models_own(error):
        return True
    if is_of_a_stand_in(error):
        return False
    if isinstance(error, LookupError | AttributeError | NameError | ImportError | StopIteration):
        return True
    if any(Path(frame.filename).parent in _DEVICES for frame in traceback.extract_tb(error.__traceback__)):
        return True
    file = Path(_last_frame(error).tb_frame.f_code.co_filename)
    is_of_values = isinstance(error, ValueError | ArithmeticError) or "'NoneType'" in str(error)
    return not file.is_relative_to(_TORCH) and (is_aimed_at or is_of_values or not file.is_relative_to(_CAPTURE))


def _line_of(error: BaseException) -> str | None:
    return next((quoted_line(x.filename, x.lineno or 0) for x in reversed(users_frames(error))), None)


def _last_frame(error: BaseException) -> Any:
    last: Any = error.__traceback__
    while last.tb_next:
        last = last.tb_next
    return last
