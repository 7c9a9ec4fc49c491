"""Rockchip's toolkit, kept at arm's length: it crashes, writes into its working folder and logs errors as success."""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from deploykit.errors import DeploykitError
from deploykit.machines import host
from deploykit.npu.environment import toolkit_python

TIME_LIMIT = 300.0  # seconds for one request
SCHEMES = {"int8": "w8a8", "int16": "w16a16i_dfp", "fp16": ""}  # fewest bytes first

Call = Sequence[np.ndarray]  # a region's inputs

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_ERROR = re.compile(r"(?:E RKNN: \[[\d:.]+\]|^E) +(\S.*)", re.MULTILINE)
# Logged as an error once for each layer that the runtime will run on the CPU, which the table of layers shows.
_CPU_LAYER_NOTE = re.compile(r"E RKNN: \[[\d:.]+\] Unkown op target: 0\n")
_EXCEPTION = re.compile(r"^(?:E +)?(\w*(?:Error|Exception)\b.*)", re.MULTILINE)
_LAYER = re.compile(r"\] \d+ +(\w+) +(\w+) +(NPU|CPU|GPU) .* (\S+) *$", re.MULTILINE)
_MEMORY = re.compile(r"Total (Internal|Weight) Memory Size: ([\d.e+]+)KB")


@dataclass(frozen=True)
class LoggedLayer:
    """A row of the toolkit's table, in its own words."""

    operator: str
    dtype: str
    place: str
    name: str


@dataclass(frozen=True)
class RknnModel:
    """A compiled region, which the toolkit that built it can simulate."""

    stem: str
    rknn: bytes
    input_shapes: list[tuple[int, ...]]
    output_shapes: list[tuple[int, ...]]
    layers: list[LoggedLayer]
    weight_bytes: int
    internal_bytes: int


class Toolkit:
    def __init__(self, platform: str, folder: Path, process: subprocess.Popen[bytes], connection: Connection) -> None:
        self.platform, self._folder, self._process, self._connection = platform, folder, process, connection
        self._builds = 0

    def build(self, model: ir.Model, precision: str, calibration: Sequence[Call], label: str) -> RknnModel:
        """`label` names the region in an error."""
        self._builds += 1
        path = self._folder / f"region{self._builds}"
        ir.save(model, path.with_suffix(".onnx"))
        with path.with_suffix(".txt").open("w") as listing:
            for number, call in enumerate(calibration):
                names = [f"{path.name}_{number}_{index}.npy" for index in range(len(call))]
                for name, array in zip(names, call, strict=True):
                    np.save(self._folder / name, array)
                print(*names, file=listing)
        doing = f"compiling {label} in {precision}"
        _, log = self._ask(doing, "build", path.name, self.platform, SCHEMES[precision])
        rows = _LAYER.findall(log)
        ends = {"InputOperator": model.graph.inputs, "OutputOperator": model.graph.outputs}
        layers = [LoggedLayer(*row) for row in rows if row[0] not in ends]
        memory = {kind: round(float(size) * 1024) for kind, size in _MEMORY.findall(log)}
        if not layers or len(memory) != 2:
            raise _failure(doing, "its log has no table of layers and memory")
        if any(sum(row[0] == end for row in rows) != len(values) for end, values in ends.items()):
            raise _failure(doing, "it changed the number of inputs or outputs")
        rknn = path.with_suffix(".rknn").read_bytes()
        inputs, outputs = shapes(model.graph.inputs), shapes(model.graph.outputs)
        return RknnModel(path.name, rknn, inputs, outputs, layers, memory["Weight"], memory["Internal"])

    def simulate(self, built: RknnModel, call: Call) -> list[np.ndarray]:
        inputs = [(shape, array.tobytes()) for shape, array in zip(built.input_shapes, call, strict=True)]
        outputs, _ = self._ask("simulating the NPU", "simulate", built.stem, inputs)
        pairs = zip(outputs, built.output_shapes, strict=True)
        return [np.frombuffer(data, np.float32).reshape(shape) for data, shape in pairs]

    def _ask(self, doing: str, *request: Any) -> tuple[Any, str]:
        """The answer, and what the toolkit logged on the way."""
        try:
            self._connection.send(request)
            if not self._connection.poll(TIME_LIMIT):
                raise _failure(doing, f"it gave no answer in {TIME_LIMIT:g} seconds")
            answer = self._connection.recv()
        except (EOFError, ConnectionError) as cause:
            status, log = self._process.wait(), self._take_log()
            said = _EXCEPTION.findall(log)[-1:] or _ERROR.findall(log) or [f"it ended with status {status}"]
            crash = host().crash_name(status)
            raise _failure(doing, f"it crashed ({crash})" if crash else said[0]) from cause
        log = self._take_log()
        if error := _ERROR.search(log):
            raise _failure(doing, error[1])
        return answer, log

    def _take_log(self) -> str:
        path = self._folder / "log"
        text = path.read_text(errors="replace")
        os.truncate(path, 0)
        return _CPU_LAYER_NOTE.sub("", _COLOUR.sub("", text))


@contextmanager
def start_toolkit(platform: str) -> Iterator[Toolkit]:
    """A process in a scratch folder. Both are gone afterwards."""
    python = toolkit_python()
    ours, theirs = Pipe()
    with ours, theirs, tempfile.TemporaryDirectory(prefix="deploykit-rknn-") as scratch:
        with (Path(scratch) / "log").open("ab") as log:
            process = subprocess.Popen(
                # Unbuffered, in C too, so that the log is whole and its lines do not cut into each other.
                [python, "-I", "-u", Path(__file__).with_name("worker.py"), str(theirs.fileno())],
                cwd=scratch,
                env=os.environ | {"TMPDIR": scratch},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
            )
        theirs.close()
        try:
            yield Toolkit(platform, Path(scratch), process, ours)
        finally:
            process.kill()
            process.wait()


def shapes(values: Sequence[ir.Value]) -> list[tuple[int, ...]]:
    return [value.shape.numpy() for value in values if value.shape is not None]


def _failure(doing: str, cause: str) -> DeploykitError:
    return DeploykitError(
        f"Rockchip's toolkit failed while {doing}: {cause.strip().rstrip('.')}. "
        "The same chip's target without -npu does not need it."
    )
