"""Run one workload on every engine, and keep each engine's fastest setting with its accuracy."""

from dataclasses import dataclass
from functools import partial

from benchmarks.engines import ENGINES, Engine
from benchmarks.engines.runner import Loaded, Runner
from benchmarks.timing import best_times
from benchmarks.trials import Trial, check, try_peers
from benchmarks.workloads import Workload
from deploykit import DeploykitError
from deploykit.accuracy import Accuracy
from deploykit.samples import Arrays


@dataclass(frozen=True)
class Result:
    engine: Engine
    seconds: float  # for one call, less the idle model's
    accuracy: Accuracy
    size: float | None  # as a share of the exported fp32 file's


@dataclass(frozen=True)
class Row:
    workload: Workload
    results: list[Result]  # of each engine that ran
    failures: dict[str, str]  # why a product has no result

    def result(self, product: str, fp32: bool) -> Result | None:
        own = (r for r in self.results if r.engine.product == product and (r.engine.precision == "fp32") == fp32)
        return next(own, None)

    def gain(self, precision: str, product: str | None = None) -> tuple[float, Engine]:
        """deploykit's speed over the fastest peer's. int8 meets every peer, however inexact; fp32 meets fp32."""
        peers = [r for r in self.results if r.engine.is_peer and precision in ("int8", r.engine.precision)]
        fastest = min((r for r in peers if product in (None, r.engine.product)), key=lambda result: result.seconds)
        return fastest.seconds / self.result("deploykit", precision == "fp32").seconds, fastest.engine


def compare(workload: Workload) -> Row:
    trials, contenders = try_peers(workload), list[tuple[Engine, Loaded, Trial]]()
    for engine in ENGINES:
        for setting, load in engine.settings.items():
            if not engine.is_peer:
                if (trial := check(workload, engine, loaded := load(workload))).fault:
                    raise DeploykitError(trial.fault)
                contenders.append((engine, loaded, trial))
            elif not (trial := trials[engine.name, setting]).fault:
                contenders.append((engine, load(workload), trial))

    results, exported = {}, workload.onnx().stat().st_size
    times = [whole - idle for whole, idle in call_times(workload, [loaded for _, loaded, _ in contenders])]
    for seconds, (engine, loaded, trial) in sorted(zip(times, contenders, strict=True), key=lambda pair: pair[0]):
        size = loaded.file.stat().st_size / exported if loaded.file else None
        results.setdefault(engine.name, Result(engine, seconds, trial.accuracy, size))
    ran = {result.engine.product for result in results.values()}
    failed = [engine for engine in ENGINES if engine.precision == "fp32" and engine.product not in ran]
    failures = {engine.product: trials[engine.name, next(iter(engine.settings))].fault for engine in failed}
    return Row(workload, list(results.values()), failures)


def call_times(workload: Workload, engines: list[Loaded]) -> list[tuple[float, float]]:
    """Each one's seconds a call from Python: on the model, and on the idle model."""
    timed = workload.timed
    idle = [[timed[0][0]] * len(calls) for calls in timed]
    jobs = [partial(_run_all, *job) for each in engines for job in ((each.run, timed), (each.idle, idle))]
    times = [seconds / sum(map(len, timed)) for seconds in best_times(jobs)]
    return list(zip(times[::2], times[1::2], strict=True))


def _run_all(runner: Runner, streams: list[list[Arrays]]) -> None:
    for calls in streams:
        runner(calls)
