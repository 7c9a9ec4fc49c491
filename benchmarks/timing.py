import time
from collections.abc import Callable, Sequence

ROUNDS = 12
TURN_SECONDS = 0.003
JOB_SECONDS = 0.4  # a job that has had this long sits out, so that the slowest peers do not set the run's length


def best_times(jobs: Sequence[Callable[[], object]], rounds: int = ROUNDS) -> list[float]:
    """Each job's least time, in seconds. Jobs take turns, so that a noisy moment hits them all alike."""
    times: list[list[float]] = [[] for _ in jobs]
    for _ in range(rounds):
        for job, runs in zip(jobs, times, strict=True):
            if sum(runs) < JOB_SECONDS:
                runs += _turn(job)
    return [min(runs) for runs in times]


def _turn(job: Callable[[], object]) -> list[float]:
    runs: list[float] = []
    stop = time.perf_counter() + TURN_SECONDS
    while (start := time.perf_counter()) < stop or len(runs) < 2:  # the first run refills the caches
        job()
        runs.append(time.perf_counter() - start)
    return runs
