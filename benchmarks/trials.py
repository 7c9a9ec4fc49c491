"""Check an engine's results before it is timed. A peer's trial is kept, with the files that it converted."""

import multiprocessing
import os
import pickle
import traceback
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.engines import ENGINES, Engine
from benchmarks.engines.runner import Loaded
from benchmarks.workloads import Workload
from deploykit.accuracy import Accuracy, Comparison

TRIAL_SECONDS = 600
# An fp32 engine under either of these computes something else, and its time means nothing.
LEAST_FP32_SNR, LEAST_FP32_AGREEMENT = 40, 0.9

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload([__name__])


@dataclass(frozen=True)
class Trial:
    fault: str = ""
    accuracy: Accuracy | None = None


def check(workload: Workload, engine: Engine, loaded: Loaded) -> Trial:
    comparison, outputs = Comparison(sequences=bool(workload.metadata.decode)), workload.outputs
    for number in workload.typical if loaded.fixed_shapes else range(len(workload.streams)):
        results = loaded.run(workload.streams[number])
        named = [r if isinstance(r, dict) else dict(zip(outputs, r, strict=True)) for r in results]
        comparison.add(workload.expected.samples[number], workload.samples.interface.join(named))
    loaded.idle(workload.timed[0][:1])
    accuracy = comparison.result()
    right = (
        (accuracy.agreement or 0) >= LEAST_FP32_AGREEMENT if accuracy.snr is None else accuracy.snr >= LEAST_FP32_SNR
    )
    return Trial("" if right or engine.precision != "fp32" else "its results are wrong", accuracy)


def try_peers(workload: Workload) -> dict[tuple[str, str], Trial]:
    """By the engine's name and the setting."""
    _ = workload.expected  # written once, for every trial to read
    trials: dict[tuple[str, str], Trial] = {}
    for engine in (engine for engine in ENGINES if engine.is_peer):
        for setting in engine.settings:
            in_fp32 = trials.get((f"{engine.product} fp32", setting), Trial())
            trials[engine.name, setting] = in_fp32 if in_fp32.fault else _trial(workload, engine, setting)
    return trials


def _trial(workload: Workload, engine: Engine, setting: str) -> Trial:
    """A peer may crash or hang on a model, so it is first tried in a process of its own."""
    path = workload.folder / "trials" / f"{engine.name} {setting}.pickle"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        unloaded = replace(workload)
        process = PROCESSES.Process(target=_try, args=(unloaded, engine, setting, path), daemon=True)
        process.start()
        process.join(TRIAL_SECONDS)
        if process.exitcode != 0:
            path.write_bytes(pickle.dumps(Trial("it hangs" if process.is_alive() else "it crashes")))
            process.kill()
    return pickle.loads(path.read_bytes())


def _try(workload: Workload, engine: Engine, setting: str, path: Path) -> None:
    with path.with_suffix(".log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    try:
        trial = check(workload, engine, engine.settings[setting](workload))
    except Exception as error:  # each peer has exceptions of its own
        traceback.print_exc()
        trial = Trial((str(error).strip() or repr(error)).splitlines()[-1][:120])
    path.write_bytes(pickle.dumps(trial))
