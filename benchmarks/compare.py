"""Run one workload on every engine, and keep each engine's fastest setting with its accuracy."""

import multiprocessing
import os
import traceback
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.engines import ENGINES, Engine
from benchmarks.engines.runner import Runner
from benchmarks.timing import best_times
from benchmarks.workloads import Workload
from deploykit.accuracy import Accuracy, Comparison
from deploykit.graph.reference import Reference
from deploykit.samples import Arrays

TRIAL_SECONDS = 300
# An fp32 peer under either of these computes something else, and its time means nothing.
LEAST_FP32_SNR, LEAST_FP32_AGREEMENT = 40, 0.9

_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload([__name__])


@dataclass(frozen=True)
class Result:
    engine: Engine
    seconds: float  # for one call
    accuracy: Accuracy


@dataclass(frozen=True)
class Row:
    name: str
    results: dict[str, Result]  # by the engine's name
    failures: dict[str, str]  # why an engine has no result

    def gain(self, precision: str) -> tuple[float, Engine]:
        """deploykit's speed over the fastest peer's. int8 meets every peer, however inexact; fp32 meets fp32."""
        peers = [r for r in self.results.values() if r.engine.is_peer and precision in ("int8", r.engine.precision)]
        fastest = min(peers, key=lambda result: result.seconds)
        return fastest.seconds / self.results[f"deploykit {precision}"].seconds, fastest.engine


def prepare(workload: Workload) -> dict[tuple[str, str], str]:
    """Build whatever the engines need. Gives the fault of each (engine, setting), which is empty if it runs."""
    for precision in ("fp32", "int8"):
        workload.artifact(precision)
    return {
        (engine.name, setting): _fault(workload, engine, setting) if engine.is_peer else ""
        for engine in ENGINES
        for setting in engine.settings
    }


def compare(workload: Workload) -> Row:
    faults = prepare(workload)
    runners = [(e, start(workload)) for e in ENGINES for name, start in e.settings.items() if not faults[e.name, name]]
    # A decoder's time depends on its input, so it needs more samples for a fair mean.
    timed = workload.streams[: 40 if workload.metadata.decode else 2]
    times = best_times([partial(_run_all, runner, timed) for _, runner in runners])

    results, expected = {}, _expected(workload)
    for seconds, (engine, runner) in sorted(zip(times, runners, strict=True), key=lambda pair: pair[0]):
        if engine.name not in results:
            results[engine.name] = Result(engine, seconds / sum(map(len, timed)), _accuracy(workload, runner, expected))
    failures = {e.name: faults[e.name, next(iter(e.settings))] for e in ENGINES if e.name not in results}
    return Row(workload.name, results, failures)


def _run_all(runner: Runner, streams: list[list[Arrays]]) -> None:
    for calls in streams:
        runner(calls)


def _expected(workload: Workload) -> list[Arrays]:
    reference = Reference(workload.model)
    return [reference.run_sample(sample.arrays) for sample in workload.samples]


def _accuracy(workload: Workload, runner: Runner, expected: list[Arrays]) -> Accuracy:
    comparison, outputs = Comparison(sequences=bool(workload.metadata.decode)), workload.outputs
    for calls, wanted in zip(workload.streams, expected, strict=True):
        named = [r if isinstance(r, dict) else dict(zip(outputs, r, strict=True)) for r in runner(calls)]
        comparison.add(wanted, workload.samples.interface.join(named))
    return comparison.result()


def _fault(workload: Workload, engine: Engine, setting: str) -> str:
    """A peer may crash or hang on a model, so it is first tried in a process of its own, once."""
    verdict = workload.folder / "trials" / f"{engine.name} {setting}.txt"
    if not verdict.exists():
        verdict.parent.mkdir(exist_ok=True)
        unloaded = Workload(workload.name, workload.recipe_path, workload.folder)
        process = _PROCESSES.Process(target=_try, args=(unloaded, engine, setting, verdict), daemon=True)
        process.start()
        process.join(TRIAL_SECONDS)
        if process.exitcode != 0:
            verdict.write_text("it hangs" if process.is_alive() else "it crashes")
            process.kill()
    return verdict.read_text()


def _try(workload: Workload, engine: Engine, setting: str, verdict: Path) -> None:
    with verdict.with_suffix(".log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    try:
        accuracy = _accuracy(workload, engine.settings[setting](workload), _expected(workload))
    except Exception as error:  # each peer has exceptions of its own
        traceback.print_exc()
        verdict.write_text((str(error).strip() or repr(error)).splitlines()[-1][:120])
        return
    snr, agreement = accuracy.snr, accuracy.agreement or 0
    wrong = agreement < LEAST_FP32_AGREEMENT if snr is None else snr < LEAST_FP32_SNR
    verdict.write_text("its results are wrong" if wrong and engine.precision == "fp32" else "")
