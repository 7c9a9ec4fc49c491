from pathlib import Path

import deploykit
from benchmarks.engines.runner import Loaded, Runner, idle_onnx
from benchmarks.workloads import Workload
from deploykit.artifact.manifest import read_manifest


def compiled(workload: Workload, precision: str, threads: int = 1) -> Loaded:
    folder = workload.artifact(precision, threads)
    run, idle = _runner(folder, workload, workload.samples.interface.flushes), _runner(_idle(workload), workload, False)
    return Loaded(run, idle, folder / read_manifest(folder).library)


def build(workload: Workload) -> None:
    """All that `compiled` needs, on one thread."""
    workload.artifact("int8")
    workload.artifact("fp32")
    _idle(workload)


def _idle(workload: Workload) -> Path:
    """It has no state, since Python never touches an artifact's."""
    if not (folder := workload.folder / "artifacts" / "idle").exists():
        deploykit.compile(idle_onnx(workload, with_state=False), folder, name="idle")
    return folder


def _runner(folder: Path, workload: Workload, flushes: bool) -> Runner:
    stream = deploykit.load(folder).stream()
    finish = stream.flush if flushes else stream.step

    def run(calls: list) -> list:
        stream.reset()
        return [*map(stream.step, calls[:-1]), finish(calls[-1])]

    return run
