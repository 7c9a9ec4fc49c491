"""Answer an artifact's NPU calls from Python, through a library that takes the place of librknnrt.so."""

import hashlib
import math
import socketserver
import struct
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from deploykit.errors import DeploykitError
from deploykit.machines import Target, Toolchain
from deploykit.npu.sources import render
from deploykit.npu.toolkit import Call


@dataclass(frozen=True)
class Answerer:
    input_shapes: Sequence[tuple[int, ...]]
    output_shapes: Sequence[tuple[int, ...]]
    run: Callable[[Call], Sequence[np.ndarray]]


def digest(model: bytes) -> str:
    return hashlib.sha256(model).hexdigest()


class _Server(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True

    def __init__(self, path: Path, answerers: Mapping[str, Answerer]) -> None:
        super().__init__(str(path), _Context)
        self.answerers, self.turn, self.failures = answerers, threading.Lock(), list[Exception]()


class _Context(socketserver.StreamRequestHandler):
    """One rknn_init and the runs that follow it. bridge.c.j2 describes the exchange."""

    server: _Server

    def handle(self) -> None:
        try:
            with suppress(EOFError, ConnectionError):
                self._serve()
        except Exception as failure:
            self.server.failures.append(failure)

    def _serve(self) -> None:
        answerer = self.server.answerers.get(digest(self._read(*struct.unpack("I", self._read(4)))))
        if answerer is None:
            raise DeploykitError("the artifact holds an NPU model that its manifest does not list. Compile it again.")
        inputs, outputs = answerer.input_shapes, answerer.output_shapes
        table = [len(inputs), len(outputs), *map(math.prod, [*inputs, *outputs])]
        self.wfile.write(np.array(table, np.uint32).tobytes())
        while True:
            call = [np.frombuffer(self._read(4 * math.prod(shape)), np.float32).reshape(shape) for shape in inputs]
            with self.server.turn:
                results = answerer.run(call)
            self.wfile.write(b"".join(result.tobytes() for result in results))

    def _read(self, size: int) -> bytes:
        if len(data := self.rfile.read(size)) < size:
            raise EOFError
        return data


@contextmanager
def answering(target: Target, answerers: Mapping[str, Answerer]) -> Iterator[dict[str, str]]:
    """The environment in which a program for this target gets these answers, keyed by each .rknn model's `digest`."""
    with tempfile.TemporaryDirectory(prefix="deploykit-npu-") as scratch:
        folder = Path(scratch)
        toolchain = Toolchain(target, folder)
        toolchain.link_shared("librknnrt.so", [toolchain.compile("bridge.c", render("bridge.c"))])
        with _Server(folder / "socket", answerers) as server:
            threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
            try:
                yield {"LD_LIBRARY_PATH": scratch, "DEPLOYKIT_NPU_SOCKET": str(folder / "socket")}
            finally:
                server.shutdown()
                if server.failures:  # the cause of whatever the program then complained of
                    raise server.failures[0]
