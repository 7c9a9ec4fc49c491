"""The one call of torch.export, and the attempts that it may take."""

import linecache
import math
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from deploykit.frontends.pytorch.calling import Call
from deploykit.frontends.pytorch.capture import runtime, script
from deploykit.frontends.pytorch.capture.branches import truth
from deploykit.frontends.pytorch.capture.calls import adopt, followed
from deploykit.frontends.pytorch.capture.interception import Interception
from deploykit.frontends.pytorch.capture.lost import refuse_lost
from deploykit.frontends.pytorch.capture.recording import Again, Choices, Recording, Refused, refusal
from deploykit.frontends.pytorch.capture.runs import Run
from deploykit.frontends.pytorch.events import Handle
from deploykit.frontends.pytorch.user_code import is_users, quoted_line
from deploykit.frontends.pytorch.variables import Path, Snapshot, Variables, is_same
from deploykit.quiet import muted
from deploykit.samples import Tensor
from deploykit.symbolic.dims import Dim

_ = runtime, script  # they must be loaded before torch.export starts
# It replaces these with its own, which the capture's tables do not know.
_BUILTINS = {"builtins.max": max, "builtins.min": min, "math.pow": math.pow}


@dataclass
class Capture:
    recording: Recording
    inputs: list[Handle] = field(default_factory=list)
    outputs: list[Handle] = field(default_factory=list)
    sizes: dict[str, Dim] = field(default_factory=dict)  # by their names in [shape]
    changed: list[Path] = field(default_factory=list)  # the attributes that it assigned or wrote to
    program: Any = None


def captured(call: Call, inputs: Sequence[Tensor], sizes: Mapping[str, int], choices: Choices) -> Capture:
    """`sizes` are an example of the run-time sizes. A loop of fixed length that cannot stay a loop is unrolled."""
    while True:
        capture = Capture(Recording(choices))
        try:
            _export(capture, call, inputs, sizes)
            return capture
        except Again:
            continue
        except (Exception, Refused) as failure:
            current = capture.recording
            fixed = [x for x in current.open if getattr(x, "fixed_length", None) and x.line not in choices.unrolled]
            if fixed:  # the shortest is the likeliest to count layers
                choices.unrolled.add(min(fixed, key=lambda loop: loop.fixed_length).line)
                continue
            if isinstance(failure, Refused):
                raise
            raise Refused(_explained(failure, current)) from failure


def _export(capture: Capture, call: Call, inputs: Sequence[Tensor], sizes: Mapping[str, int]) -> None:
    """The program's own inputs only carry the run-time sizes. The model's inputs and outputs pass through markers."""
    current = capture.recording

    def _captured_forward(*carriers: torch.Tensor) -> tuple[()]:
        numbers = {name: x.shape[0] for name, x in zip(sizes, carriers, strict=True)}
        capture.sizes = {name: current.sizes.declare(number, 1) for name, number in numbers.items()}
        with current.active(), _no_guesses(numbers):
            adopt(call.model)
            before = (call.state.running or call.state.loaded).snapshot
            with Interception(current):
                capture.inputs = [Handle() for _ in inputs]
                tensors = [
                    current.receive(handle, ([numbers.get(str(n), n) for n in x.shape], call.torch_dtype(x.dtype)))
                    for handle, x in zip(capture.inputs, inputs, strict=True)
                ]
                capture.outputs = [current.send(_output(x)) for x in followed(type(call).forward)(call, *tensors)]
            capture.changed = _changed(before, Variables(current.modules).snapshot(), current)
            if pinned := [name for name, number in numbers.items() if not number.node.expr.free_symbols]:
                raise refusal(_pinning(pinned[0]), current.line_that_pinned or current.last_line)
        return ()

    class Root(nn.Module):
        def forward(self, *carriers: torch.Tensor) -> tuple[()]:
            return _captured_forward(*carriers)

    carriers = tuple(torch.empty(max(size, 2), 0) for size in sizes.values())
    free = tuple({0: torch.export.Dim.AUTO} for _ in sizes)
    with warnings.catch_warnings(action="ignore"), muted(), torch.no_grad():
        capture.program = torch.export.export(Root(), carriers, dynamic_shapes=(free,) if free else None, strict=False)


def _output(result: Any) -> torch.Tensor:
    refuse_lost(result)
    if isinstance(result, Run):
        raise refusal("returns a list whose length is only known at run time. Return torch.stack of it.")
    if not isinstance(result, torch.Tensor):
        raise refusal("returns a complex tensor, which ONNX does not have. Return torch.view_as_real of it.")
    return result


def _changed(before: Snapshot, after: Snapshot, current: Recording) -> list[Path]:
    return [
        path
        for path, value in before.leaves.items()
        if id(value) in current.constants.written
        or not (path in after and (is_same(value, after[path]) or current.is_stand_in(after[path], value)))
    ]


@contextmanager
def _no_guesses(numbers: Mapping[str, Any]) -> Iterator[None]:
    """Where Python needs a plain value, PyTorch would give the example's. In the user's code that is refused."""

    def checked(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def convert(number: Any) -> Any:
            if not is_users(sys._getframe(1).f_code.co_filename) or not number.node.expr.free_symbols:
                return original(number)
            if isinstance(number, torch.SymBool) and isinstance(holds := truth(number), bool):
                return holds
            if not linecache.getline(sys._getframe(1).f_code.co_filename, 1):
                raise refusal("has no source file, so its loops and branches cannot be followed. Put it in a .py file.")
            free = number.node.expr.free_symbols
            names = [name for name, size in numbers.items() if size.node.expr in free]
            raise refusal(_pinning(names[0] if names and len(names) == len(free) else ""))

        return convert

    with ExitStack() as patches:
        conversions = {
            torch.SymBool: ["__bool__"],
            torch.SymInt: ["__index__", "__int__"],
            torch.SymFloat: ["__float__"],
        }
        for kind, names in conversions.items():
            for name in names:
                patches.enter_context(patch.object(kind, name, checked(getattr(kind, name))))
        for name, builtin in _BUILTINS.items():
            patches.enter_context(patch(name, builtin))
        # A distribution's checks read its parameters' values, and change no result.
        patches.enter_context(patch.object(torch.distributions.Distribution, "_validate_args", False))
        yield


def _pinning(size: str) -> str:
    if size:
        return f"needs a plain number, where it has the run-time size {size}. Make {size} a number in [shape]."
    return "needs a plain number, where it has one that is only known at run time. Write it with tensors, or with `if`."


def _explained(failure: BaseException, current: Recording) -> str:
    frames = [frame for frame in traceback.extract_tb(failure.__traceback__) if is_users(frame.filename)]
    line = quoted_line(frames[-1].filename, frames[-1].lineno or 0) if frames else current.script_line or "it"
    if "DataDependent" in type(failure).__name__:
        return f"{line} {_pinning('')}"
    said = (str(failure).strip().splitlines() or [""])[0].rstrip(".")
    return f"{line} runs, but cannot be exported: {type(failure).__name__}: {said}. Write it with torch's functions."
