"""Answer an artifact's NPU calls from Python, through a library that takes the place of librknnrt.so."""

import hashlib
import math
import struct
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path

import numpy as np

from deploykit.errors import DeploykitError
from deploykit.machines import Target, Toolchain
from deploykit.machines.systems.linux.channel import serving
from deploykit.npu.runner import RegionRunner
from deploykit.npu.sources import render


def digest(model: bytes) -> str:
    return hashlib.sha256(model).hexdigest()


@contextmanager
def bridged(target: Target, runners: Mapping[str, RegionRunner]) -> Iterator[dict[str, str]]:
    """The environment in which a program for this target gets these answers, keyed by each .rknn model's `digest`."""
    one_at_a_time = threading.Lock()

    def converse(requests: BufferedIOBase, replies: BufferedIOBase) -> None:
        """One rknn_init and the runs that follow it. bridge.c.j2 describes the exchange."""
        runner = runners.get(digest(_read(requests, *struct.unpack("I", _read(requests, 4)))))
        if runner is None:
            raise DeploykitError("the artifact holds an NPU model that its manifest does not list. Compile it again.")
        inputs, outputs = runner.input_shapes, runner.output_shapes
        table = [len(inputs), len(outputs), *map(math.prod, [*inputs, *outputs])]
        replies.write(np.array(table, np.uint32).tobytes())
        while True:
            call = [np.frombuffer(_read(requests, 4 * math.prod(shape)), np.float32).reshape(shape) for shape in inputs]
            with one_at_a_time:
                results = runner.run(call)
            replies.write(b"".join(result.tobytes() for result in results))

    with tempfile.TemporaryDirectory(prefix="deploykit-npu-") as scratch:
        toolchain = Toolchain(target, Path(scratch))
        toolchain.link_shared("librknnrt.so", [toolchain.compile("bridge.c", render("bridge.c"))])
        with serving(converse, toolchain.folder) as environment:
            yield environment


def _read(requests: BufferedIOBase, size: int) -> bytes:
    if len(data := requests.read(size)) < size:
        raise EOFError
    return data
