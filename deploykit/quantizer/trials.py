"""Run a model on this machine with any choice of weights. It is compiled once, and a trial only swaps pointers."""

import ctypes
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from deploykit.compiler.compiled import Fault
from deploykit.compiler.driver import Driver
from deploykit.compiler.ir.expr import Buffer
from deploykit.compiler.ir.program import Program
from deploykit.compiler.kernels.assembly import assemble
from deploykit.compiler.lowering import lower
from deploykit.compiler.memory import ALIGNMENT, plan_memory
from deploykit.compiler.pipeline import pack_constants
from deploykit.errors import DeploykitError, stage
from deploykit.formats import StoredWeight
from deploykit.machines import Target, Toolchain, find_target
from deploykit.metadata import Metadata
from deploykit.quantizer.instrument import DECISION, EVENTS, KERNELS, PASS, add_switches, report_decisions
from deploykit.quantizer.rounding import Inputs
from deploykit.quantizer.weights import Weight, find_weights, worth_rounding
from deploykit.samples import Arrays, Interface, Sample

_Report = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.POINTER(ctypes.c_void_p))
_ROWS_AT_A_TIME = 512
_FAULTS = {
    Fault.SIZE: "its sizes do not fit the model",
    Fault.INDEX: "a token, index or length in it is out of range",
    Fault.LIMIT: "it takes a loop or a size past its limit",
}


class Faulted(DeploykitError):
    """The model refused a call."""


@dataclass(frozen=True)
class Packed:
    """One weight, as the kernels read it."""

    kernel: int
    buffers: dict[Buffer, np.ndarray]


@dataclass(frozen=True)
class Result:
    outputs: Arrays
    decisions: list[bytes]  # the float32 scores behind each choice that the model made


class Trials:
    def __init__(self, model: ir.Model) -> None:
        target, model = find_target("host"), model.clone()
        self._isa = target.instructions
        report_decisions(model)
        lowering = lower(model, self._isa.lanes)
        self.all_weights = find_weights(lowering)
        self.weights = worth_rounding(self.all_weights)
        self._program, self._signature = lowering.program, lowering.program.signature
        self.interface = Interface.of_compiled(self._signature, Metadata.of(model).stream)
        self._floats = {weight: self.pack(weight, StoredWeight(weight.values)) for weight in self.weights}
        self._buffers = [buffer for packed in self._floats.values() for buffer in packed.buffers]
        add_switches(self._program, self._buffers)
        with stage("compiling the model for trials"):
            self._library = _build(self._program, self._buffers, target)
        self._library.trial_core_workspace.restype = ctypes.c_uint64
        self._workspace = _aligned(0)

    def pack(self, weight: Weight, stored: StoredWeight) -> Packed:
        stored = stored if stored.precision in KERNELS else replace(stored, precision="fp32")
        pieces = {weight.table: stored.values.tobytes()} if weight.table else {}
        for buffer, matrix in weight.matrices.items():
            pieces[buffer] = replace(matrix, weight=stored).packed(self._isa)
        buffers = {buffer: _aligned(len(piece)) for buffer, piece in pieces.items()}
        for buffer, piece in pieces.items():
            buffers[buffer][:] = np.frombuffer(piece, np.uint8)
        return Packed(KERNELS.index(stored.precision), buffers)

    def run(self, sample: Sample, choice: Mapping[Weight, Packed]) -> Result:
        """Weights that `choice` leaves out are fp32."""
        decisions = []

        def keep(event: int, number: int, pointers: Any) -> None:
            count = ctypes.c_int64.from_address(pointers[1]).value
            decisions.append(ctypes.string_at(pointers[0], 4 * count))

        return Result(self._run(sample, choice, keep, watching=False), decisions)

    def watch(self, samples: Iterable[Sample]) -> dict[Buffer, Inputs]:
        """What each matrix multiplies in fp32."""
        matrices = {buffer: matrix for weight in self.weights for buffer, matrix in weight.matrices.items()}
        seen = {buffer: Inputs(matrix.positions.shape[-1]) for buffer, matrix in matrices.items()}
        waiting: dict[Buffer, list[bytes]] = {buffer: [] for buffer in seen}

        def flush(buffer: Buffer) -> None:
            seen[buffer].add(np.frombuffer(b"".join(waiting[buffer]), np.float32).reshape(-1, len(seen[buffer].peaks)))
            waiting[buffer].clear()

        def keep(event: int, number: int, pointers: Any) -> None:
            if event == PASS:
                seen[self._buffers[number]].passes += 1
            elif event != DECISION:
                rows = waiting[buffer := self._buffers[number]]
                rows.append(ctypes.string_at(pointers[0], 4 * len(seen[buffer].peaks)))
                if len(rows) == _ROWS_AT_A_TIME:
                    flush(buffer)

        for sample in samples:
            self._run(sample, {}, keep, watching=True)
        for buffer in seen:
            flush(buffer)
        return seen

    def _run(
        self, sample: Sample, choice: Mapping[Weight, Packed], listen: Callable[[int, int, Any], None], watching: bool
    ) -> Arrays:
        packs = [choice.get(weight, floats) for weight, floats in self._floats.items()]
        switches = [watching, *(packed.kernel for packed in packs for _ in packed.buffers)]
        states = [state.first.copy() for state in self._signature.states]
        held = [array.ctypes.data for array in (*states, *(a for packed in packs for a in packed.buffers.values()))]

        @_Report
        def report(device: int, region: int, pointers: Any) -> int:
            listen(region % EVENTS, region // EVENTS, pointers)
            return 0

        host = (ctypes.c_void_p * 4)(None, None, ctypes.cast(report, ctypes.c_void_p), None)
        try:
            with _callbacks_may_raise(), stage(f"running {sample.place}"):
                calls = self.interface.calls(sample.arrays)
                return self.interface.join(self._call(call, switches, held, host) for call in calls)
        except Faulted as fault:
            raise Faulted(f"{sample.place}: {fault}. Mend or remove this sample.") from fault

    def _call(self, feeds: Arrays, switches: Sequence[int], held: Sequence[int], host: ctypes.Array) -> Arrays:
        signature, library = self._signature, self._library
        inputs = [np.asarray(feeds[tensor.name], order="C") for tensor in signature.inputs]
        extents = {
            d: n for t, x in zip(signature.inputs, inputs, strict=True) for d, n in zip(t.shape, x.shape, strict=True)
        }
        sizes = _array(ctypes.c_int64, [*(extents[size.name] for size in signature.sizes), *switches])
        dims = (ctypes.c_int64 * len(self._program.output_dims))()

        def shapes() -> list[tuple[int, ...]]:
            rest = iter(dims)
            return [tuple(islice(rest, len(tensor.shape))) for tensor in signature.outputs]

        library.trial_core_capacity(sizes, dims)
        if min(dims, default=0) < 0:
            raise Faulted(_FAULTS[Fault.SIZE])
        outputs = [np.empty(shape, tensor.dtype) for shape, tensor in zip(shapes(), signature.outputs, strict=True)]
        if (needed := library.trial_core_workspace(sizes)) > len(self._workspace):
            self._workspace = _aligned(needed)
        tensors = _array(ctypes.c_void_p, [*(array.ctypes.data for array in inputs + outputs), *held])
        if fault := library.trial_core_run(sizes, tensors, self._workspace.ctypes, dims, host):
            raise Faulted(_FAULTS[fault])
        return {
            tensor.name: np.ndarray(shape, tensor.dtype, array)
            for tensor, shape, array in zip(signature.outputs, shapes(), outputs, strict=True)
        }


def _build(program: Program, swapped: Sequence[Buffer], target: Target) -> ctypes.CDLL:
    fixed = {buffer: matrix for buffer, matrix in program.matrices.items() if buffer not in swapped}
    weights, constants = pack_constants(replace(program, matrices=fixed), target.instructions)
    driver = Driver(
        program, plan_memory(program), constants | dict.fromkeys(swapped, range(0)), "trial", target.instructions
    )
    source = driver.source()
    kernels = assemble(driver.functions, target)
    with tempfile.TemporaryDirectory(prefix="deploykit-") as folder:
        toolchain = Toolchain(target, Path(folder))
        objects = [
            toolchain.compile("driver.c", source, "-fvisibility=default"),
            toolchain.compile("kernels.s", "".join(kernels)),
            toolchain.embed("trial_weights", weights),
        ]
        return ctypes.CDLL(str(toolchain.link_shared("trial.so", objects)))


def _array(kind: Any, items: Sequence[int]) -> ctypes.Array:
    return (kind * len(items))(*items)


def _aligned(size: int) -> np.ndarray:
    memory = np.zeros(size + ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:size]


@contextmanager
def _callbacks_may_raise() -> Iterator[None]:
    """ctypes would print a callback's exception, even Ctrl-C, and carry on."""
    raised: list[Any] = []
    hook, sys.unraisablehook = sys.unraisablehook, raised.append
    try:
        yield
    finally:
        sys.unraisablehook = hook
        if raised:
            raise raised[0].exc_value
