"""Runs under the emulated Python: guest.py JOBS RESULTS. The counter reports at each getppid()."""

import os
import pickle
import runpy
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

Engine = Callable[[dict[str, np.ndarray]], dict[str, np.ndarray]]


def deploykit(folder: str) -> Engine:
    model = runpy.run_path(f"{folder}/python/model_binding.py")["load"](folder)
    return model.stream().step if model.manifest["interface"]["states"] else model.run


def onnxruntime(path: str, first: dict[str, np.ndarray], sources: dict[str, str]) -> Engine:
    from onnxruntime import InferenceSession, SessionOptions

    options = SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session, state = InferenceSession(path, options), dict(first)
    names = [output.name for output in session.get_outputs()]

    def call(feeds: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        results = dict(zip(names, session.run(names, feeds | state), strict=True))
        state.update({name: results.pop(output) for name, output in sources.items()})
        return results

    return call


def ncnn(stem: str, half: bool) -> Engine:
    from ncnn import Mat, Net

    net = Net()
    net.opt.num_threads, net.opt.use_vulkan_compute = 1, False
    net.opt.use_fp16_storage = net.opt.use_fp16_packed = net.opt.use_fp16_arithmetic = half
    if net.load_param(f"{stem}.param") or net.load_model(f"{stem}.bin"):
        raise ValueError(f"ncnn cannot load {stem}")

    def call(feeds: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        extractor = net.create_extractor()
        extractor.input("in0", Mat(feeds["x"][:, 0]).clone())
        return {"y": np.array(extractor.extract("out0")[1])[:, None]}

    return call


def main() -> None:
    """Each job's first call only warms up."""
    results = []
    for engine, arguments, (first, *calls) in pickle.loads(Path(sys.argv[1]).read_bytes()):
        call = globals()[engine](*arguments)
        call(first)
        os.getppid()
        outputs = [call(feeds) for feeds in calls]
        os.getppid()
        results.append(outputs)
    Path(sys.argv[2]).write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main()
