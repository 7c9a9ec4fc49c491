"""The one call of torch.export, and the attempts that it may take."""

import dis
import gc
import math
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FrameType, FunctionType
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from deploykit.frontends.pytorch.calling import Call
from deploykit.frontends.pytorch.capture import runtime, script
from deploykit.frontends.pytorch.capture.calls import adopt, callee, follow_hooks
from deploykit.frontends.pytorch.capture.carrying.state import KeptState, StateTensor
from deploykit.frontends.pytorch.capture.operators.complex_functions import held_as_pairs
from deploykit.frontends.pytorch.capture.operators.interception import Interception
from deploykit.frontends.pytorch.capture.python.arrays import held_as_tensors
from deploykit.frontends.pytorch.capture.python.numbers import python_arithmetic
from deploykit.frontends.pytorch.capture.results import output, settled
from deploykit.frontends.pytorch.capture.rewriting.following import is_rewritten, rewritten_code
from deploykit.frontends.pytorch.capture.tracing.conditions import require
from deploykit.frontends.pytorch.capture.tracing.findings import Findings, Precaution, Refused, RestartCapture
from deploykit.frontends.pytorch.capture.tracing.guards import Guards
from deploykit.frontends.pytorch.capture.tracing.recording import Recording, refusal
from deploykit.frontends.pytorch.capture.values.mixing import check_decisions
from deploykit.frontends.pytorch.events import Handle
from deploykit.frontends.pytorch.internals import (
    hooks_of_all_modules,
    is_traced,
    with_true_division,
    without_bookkeeping,
    without_causal_guesses,
)
from deploykit.frontends.pytorch.quiet import muted
from deploykit.frontends.pytorch.spectra import Spectrum
from deploykit.frontends.pytorch.tables import attributes_of
from deploykit.frontends.pytorch.user_code import is_written_by_user, quoted_line, users_frames
from deploykit.frontends.pytorch.variables import StandIn
from deploykit.frontends.pytorch.watching import watching
from deploykit.samples import Tensor
from deploykit.symbolic.dims import UNBOUNDED, Dim

_ = runtime, script  # they must be loaded before torch.export starts
# It replaces these with its own, which the capture's tables do not know.
_BUILTINS = {"builtins.max": max, "builtins.min": min, "math.pow": math.pow}
_MOST_ATTEMPTS = 200


@dataclass(frozen=True)
class Request:
    """What is to be captured."""

    call: Call
    inputs: Sequence[Tensor]
    outputs: Sequence[str]
    example: Mapping[str, int]  # of each dynamic dimension
    limits: Mapping[str, int] = field(default_factory=dict)  # those that the graph may rely on, and then checks
    stream: str | None = None
    initial: Mapping[str, Any] = field(default_factory=dict)  # as the recipe gives it


@dataclass
class Capture:
    recording: Recording
    inputs: list[Handle] = field(default_factory=list)
    outputs: list[Handle] = field(default_factory=list)
    states: list[StateTensor] = field(default_factory=list)
    failed: Handle | None = None  # whether a check has failed
    sizes: dict[str, Dim] = field(default_factory=dict)  # by their names in [shape]
    unseen: set[CodeType] = field(default_factory=set)  # the user's code that ran as it was written
    program: Any = None


def captured(request: Request, findings: Findings) -> Capture:
    roots = request.call.loaded.roots
    with held_as_pairs(roots), held_as_tensors(roots if Precaution.ARRAYS_AS_TENSORS in findings.precautions else []):
        return _captured(request, findings)


def _captured(request: Request, findings: Findings) -> Capture:
    """A loop of fixed length that cannot stay a loop is unrolled."""
    states = defaultdict[Any, KeptState](KeptState)  # a layout that holds two types as one cannot part them again
    for _ in range(_MOST_ATTEMPTS):
        capture = Capture(Recording(findings, keeps_float64=request.call.floats != torch.float64))
        try:
            _export(capture, request, states[frozenset(findings.precautions)])
            return capture
        except RestartCapture:
            continue
        except (Exception, Refused) as failure:
            loops: list[Any] = capture.recording.open
            fixed = [x for x in loops if getattr(x, "fixed_length", None) and x.line not in findings.unrolled]
            if _follow_unseen(capture):
                continue
            refused = failure if isinstance(failure, Refused) else Refused(_explained(failure, capture.recording))
            if not fixed:
                raise refused from (failure.__cause__ if refused is failure else failure)
            # The shortest is the likeliest to count layers.
            findings.unrolled[min(fixed, key=lambda loop: loop.fixed_length).line] = refused
    raise Refused("it changes what it keeps in ever new ways. Give each attribute its final shape in the constructor.")


def _export(capture: Capture, request: Request, state: KeptState) -> None:
    """The program's own inputs only carry the dynamic dimensions.

    The model's inputs and outputs pass through markers.
    """
    current, call, hooks = capture.recording, request.call, [dict(table) for table in hooks_of_all_modules()]

    def _captured_forward(*carriers: torch.Tensor) -> tuple[()]:
        numbers = {name: x.shape[0] for name, x in zip(request.example, carriers, strict=True)}
        capture.sizes = {name: current.sizes.declare(number, 1) for name, number in numbers.items()}
        current.streamed = {number.node.expr for name, number in numbers.items() if name == request.stream}
        current.dimensions = {number.node.expr: name for name, number in numbers.items()}
        guards = Guards(current)
        with current.active(), _patched(), guards.active(), python_arithmetic():
            adopt(call.model)
            for table, own in zip(hooks_of_all_modules(), hooks, strict=True):
                current.undoing.enter_context(patch.dict(table, own))
            follow_hooks(*hooks_of_all_modules())
            _rewrite_in_place(current)
            current.add_roots([("", call.model), *((x.name, x) for x in call.loaded.globals.known.values())])
            current.add_roots([("hook", hook) for table in hooks for hook in table.values()])
            current.undoing.callback((loaded := current.snapshot([])).restore)
            with Interception(current, guards), watching(partial(_notice, capture, call)):
                capture.inputs = [Handle() for _ in request.inputs]
                tensors = [
                    current.receive(handle, ([numbers.get(str(n), n) for n in x.shape], call.torch_dtype(x.dtype)))
                    for handle, x in zip(capture.inputs, request.inputs, strict=True)
                ]
                for name, number in numbers.items():
                    require(name not in request.limits or number <= request.limits.get(name, UNBOUNDED))
                state.enter(loaded)
                method, args, kwargs = call.bound(tensors)
                results = call.flat(settled(callee(method)(*args, **kwargs)))
                if _follow_unseen(capture):
                    raise RestartCapture
                capture.states = state.leave([*call.names, *request.outputs], request.initial)
                capture.outputs = [current.send(output(x)) for x in results]
                capture.failed = None if current.failed is None else current.send(current.failed)
                check_decisions()
                _refuse_blind_code(capture)
                current.locate()
        return ()

    class Root(nn.Module):
        def forward(self, *carriers: torch.Tensor) -> tuple[()]:
            return _captured_forward(*carriers)

    carriers = tuple(torch.empty(max(size, 2), 0) for size in request.example.values())
    free = tuple({0: torch.export.Dim.AUTO} for _ in carriers)
    with (
        warnings.catch_warnings(action="ignore"),
        muted(),
        torch.no_grad(),
        without_bookkeeping(),
        with_true_division(),
        patch.dict(hooks_of_all_modules()[0], clear=True),  # they are not meant for the modules around the model
        patch.dict(hooks_of_all_modules()[1], clear=True),
    ):
        capture.program = torch.export.export(Root(), carriers, dynamic_shapes=(free,) if free else None, strict=False)


def _notice(capture: Capture, call: Call, frame: FrameType) -> None:
    capture.recording.add_roots(call.loaded.globals.new_in(frame.f_code, frame.f_globals))
    if not is_rewritten(frame.f_code):
        capture.unseen.add(frame.f_code)


def _follow_unseen(capture: Capture) -> bool:
    """Whether more code is to be followed next time: properties, constructors, hooks and whatever else Python calls."""
    known = capture.recording.findings.called_unseen
    new = {code for code in capture.unseen - known if rewritten_code(code) is not None}
    known |= new
    return bool(new)


def _rewrite_in_place(current: Recording) -> None:
    codes = current.findings.called_unseen
    for function in gc.get_referrers(*codes) if codes else ():
        if isinstance(function, FunctionType) and function.__code__ in codes:
            code = rewritten_code(function.__code__)
            if code is not None and code.co_freevars == function.__code__.co_freevars:
                current.undoing.callback(setattr, function, "__code__", function.__code__)
                function.__code__ = code


def _refuse_blind_code(capture: Capture) -> None:
    """Python lets no stand-in answer `is`."""
    for code in capture.unseen if capture.recording.has_choices else ():
        asks_is = any(x.opname == "IS_OP" or "_NONE" in x.opname for x in dis.get_instructions(code))
        if asks_is and is_written_by_user(code):
            line = quoted_line(code.co_filename, code.co_firstlineno)
            raise refusal("has no source file, so its branches cannot be followed. Put it in a .py file.", line)


@contextmanager
def _patched() -> Iterator[None]:
    own_setattr = nn.Module.__setattr__

    def assign(module: nn.Module, name: str, value: Any) -> None:
        # These may stand for a buffer or a parameter, though they are none.
        if isinstance(value, StandIn | Spectrum) or (is_traced(value) and name in vars(module)["_parameters"]):
            attributes_of(module)[name] = value
        else:
            own_setattr(module, name, value)

    with ExitStack() as patches:
        for name, builtin in _BUILTINS.items():
            patches.enter_context(patch(name, builtin))
        patches.enter_context(patch.object(nn.Module, "__setattr__", assign))
        patches.enter_context(without_causal_guesses())
        # A distribution's checks read its parameters' values, and change no result.
        patches.enter_context(patch.object(torch.distributions.Distribution, "_validate_args", False))
        yield


def _explained(failure: BaseException, current: Recording) -> str:
    frames = users_frames(failure)
    line = quoted_line(frames[-1].filename, frames[-1].lineno or 0) if frames else current.script_line or "it"
    if "DataDependent" in type(failure).__name__:
        return f"{line} needs a plain number, where it has one that is only known at run time. Write it with tensors."
    said = (str(failure).strip().splitlines() or [""])[0].rstrip(".")
    return f"{line} runs, but cannot be exported: {type(failure).__name__}: {said}. Write it with torch's functions."
