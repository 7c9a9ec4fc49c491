"""What stands in for the NPU when a region is called: the simulator, or ONNX Runtime."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from deploykit.npu.toolkit import Call


@dataclass(frozen=True)
class RegionRunner:
    input_shapes: Sequence[tuple[int, ...]]
    output_shapes: Sequence[tuple[int, ...]]
    run: Callable[[Call], Sequence[np.ndarray]]

    def run_in_place(self, addresses: Sequence[int]) -> None:
        """For a driver in this process, given the address of each input and then of each output."""
        shapes = [*self.input_shapes, *self.output_shapes]
        pointers = [ctypes.cast(addresses[index], ctypes.POINTER(ctypes.c_float)) for index in range(len(shapes))]
        tensors = list(map(np.ctypeslib.as_array, pointers, shapes))
        inputs, outputs = tensors[: len(self.input_shapes)], tensors[len(self.input_shapes) :]
        for output, result in zip(outputs, self.run([x.copy() for x in inputs]), strict=True):
            output[...] = result
