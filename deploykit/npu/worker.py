"""Answers `toolkit.Toolkit`, as a script in the toolkit's own environment. It imports nothing of deploykit.

Arrays travel as bytes, because the two sides' versions of numpy cannot read each other's pickles.
"""

import gc
import sys
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

gc.set_threshold(50_000, 2, 5)  # or collecting garbage takes a third of the toolkit's import
from rknn.api import RKNN  # noqa: E402

models: dict[str, Any] = {}


def build(stem: str, platform: str, scheme: str) -> None:
    """STEM.onnx becomes STEM.rknn. A quantization scheme is calibrated on the files that STEM.txt lists."""
    model = models[stem] = RKNN(verbose=True)
    check("config", model.config(target_platform=platform, quantized_dtype=scheme or "w8a8"))
    check("load_onnx", model.load_onnx(f"{stem}.onnx"))
    check("build", model.build(do_quantization=bool(scheme), dataset=f"{stem}.txt" if scheme else None))
    check("export_rknn", model.export_rknn(f"{stem}.rknn"))
    # With no target this is the simulator. With one it would start adb and look for a device.
    check("init_runtime", model.init_runtime())


def simulate(stem: str, inputs: list[tuple[tuple[int, ...], bytes]]) -> list[bytes]:
    arrays = [np.frombuffer(data, np.float32).reshape(shape).copy() for shape, data in inputs]
    outputs = models[stem].inference(arrays, data_format=["nchw"] * len(arrays))
    return [np.asarray(output, np.float32).tobytes() for output in outputs]


def check(call: str, status: int | None) -> None:
    if status:
        raise RuntimeError(f"{call} returned {status}")


def serve(connection: Connection) -> None:
    """Until the other side ends this process. An exception ends it too, with its story in the log."""
    requests: dict[str, Any] = {"build": build, "simulate": simulate}
    while True:
        request, *arguments = connection.recv()
        connection.send(requests[request](*arguments))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
