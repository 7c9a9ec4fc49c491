"""Link a compiled model for this machine and call it in this process, with no artifact around it."""

import ctypes
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from deploykit.compiler.compiled import Compiled, Fault, Signature
from deploykit.compiler.memory import ALIGNMENT
from deploykit.errors import DeploykitError
from deploykit.machines import Toolchain, find_target
from deploykit.samples import Arrays, Interface
from deploykit.samples.inference import Inference, Stream

# Answers a `deploykit.External` node, given its region and the address of each input and then of each output.
External: TypeAlias = Callable[[int, Sequence[int]], None]

_ExternalFunction = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.POINTER(ctypes.c_void_p))
_FAULTS = {
    Fault.SIZE: "its sizes do not fit the model",
    Fault.INDEX: "a token, index or length in it is out of range, or it fails one of the model's own checks",
    Fault.LIMIT: "it takes a loop or a size past its limit",
}


class CallRefused(DeploykitError):
    """The model refused a call."""


class LoadedModel(Inference):
    """`compiled` must be for the target `host`, under this `name`. Inputs are trusted to fit `interface`."""

    def __init__(self, compiled: Compiled, name: str, stream: str | None) -> None:
        self.interface = Interface.of_compiled(compiled.signature, stream)
        self.external: External = lambda region, addresses: None
        # For an instrumented program: the sizes that no input gives, and the tensors that follow the states.
        self.other_sizes: Mapping[str, int] = {}
        self.other_tensors: Sequence[np.ndarray] = ()
        self._signature, self._core = compiled.signature, _Core(compiled, name)

    def run_stream(self, calls: Stream) -> list[Arrays]:
        states = [state.first.copy() for state in self._signature.states]

        @_ExternalFunction
        def external(device: int, region: int, addresses: Any) -> int:
            self.external(region, addresses)
            return 0

        host = (ctypes.c_void_p * 5)(None, None, ctypes.cast(external, ctypes.c_void_p), None, None)
        results, call = [], None
        with _callbacks_may_raise():
            for inputs in calls:
                if call is None or not call.fits(inputs):
                    call = _Call(self._core, self._signature, inputs, self.other_sizes, [*states, *self.other_tensors])
                results.append(call.run(inputs, host))
        return results


class _Core:
    """The driver's three functions, which `compiler.compiled` describes, and memory for them to work in."""

    def __init__(self, compiled: Compiled, name: str) -> None:
        # Some systems cannot delete a library while it is loaded.
        with tempfile.TemporaryDirectory(prefix="deploykit-", ignore_cleanup_errors=True) as folder:
            toolchain = Toolchain(find_target("host"), Path(folder))
            objects = [
                toolchain.compile("driver.c", compiled.driver, "-fvisibility=default"),
                *toolchain.assemble(compiled.assembly, compiled.faster_assembly),
                toolchain.embed(f"{name}_weights", compiled.weights),
            ]
            library = ctypes.CDLL(str(toolchain.link_shared(f"{name}.library", objects)))
        self.capacity, self.run = library[f"{name}_core_capacity"], library[f"{name}_core_run"]
        self._workspace_bytes = library[f"{name}_core_workspace"]
        self._workspace_bytes.restype = ctypes.c_uint64
        self._workspace = aligned(b"")

    def workspace(self, sizes: ctypes.Array) -> np.ndarray:
        if (needed := self._workspace_bytes(sizes)) > len(self._workspace):
            self._workspace = aligned(bytes(needed))
        return self._workspace


class _Call:
    """The arguments for inputs of one shape. A step may take a microsecond, so a stream's calls share them."""

    def __init__(
        self, core: _Core, signature: Signature, like: Arrays, other_sizes: Mapping[str, int], held: list[np.ndarray]
    ) -> None:
        self._core, self._signature = core, signature
        self._inputs = {tensor.name: np.empty(like[tensor.name].shape, tensor.dtype) for tensor in signature.inputs}
        extents: dict[int | str, int] = {}
        for tensor in signature.inputs:
            extents.update(zip(tensor.shape, like[tensor.name].shape, strict=True))
        extents.update(other_sizes.items())
        sizes = _array(ctypes.c_int64, [extents[size.name] for size in signature.sizes])

        self._dims = (ctypes.c_int64 * sum(len(tensor.shape) for tensor in signature.outputs))()
        core.capacity(sizes, self._dims)
        if min(self._dims, default=0) < 0:
            raise CallRefused(_FAULTS[Fault.SIZE])
        largest = zip(signature.outputs, self._shapes(), strict=True)
        self._outputs = {tensor.name: np.empty(shape, tensor.dtype) for tensor, shape in largest}
        self._varies = any(tensor.varies for tensor in signature.outputs)

        tensors = [*self._inputs.values(), *self._outputs.values(), *held]
        addresses = _array(ctypes.c_void_p, [tensor.ctypes.data for tensor in tensors])
        self._arguments = sizes, addresses, ctypes.c_void_p(core.workspace(sizes).ctypes.data), self._dims

    def fits(self, inputs: Arrays) -> bool:
        return all(inputs[name].shape == buffer.shape for name, buffer in self._inputs.items())

    def run(self, inputs: Arrays, host: ctypes.Array) -> Arrays:
        for name, buffer in self._inputs.items():
            buffer[...] = inputs[name]
        if fault := self._core.run(*self._arguments, host):
            raise CallRefused(_FAULTS[fault])
        if not self._varies:
            return {name: buffer.copy() for name, buffer in self._outputs.items()}
        filled = zip(self._outputs.items(), self._shapes(), strict=True)
        return {name: np.ndarray(shape, buffer.dtype, buffer).copy() for (name, buffer), shape in filled}

    def _shapes(self) -> list[tuple[int, ...]]:
        dims = iter(self._dims)
        return [tuple(islice(dims, len(tensor.shape))) for tensor in self._signature.outputs]


def aligned(data: bytes) -> np.ndarray:
    """A copy that starts where kernels expect weights and workspaces to."""
    memory = np.empty(len(data) + ALIGNMENT, np.uint8)
    copy = memory[-memory.ctypes.data % ALIGNMENT :][: len(data)]
    copy[:] = np.frombuffer(data, np.uint8)
    return copy


def _array(kind: Any, items: Sequence[int]) -> ctypes.Array:
    return (kind * len(items))(*items)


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
