import re
import subprocess
from dataclasses import replace
from datetime import timedelta
from functools import cache

import numpy as np
import onnx
import pytest

import deploykit
from deploykit import DeploykitError
from deploykit.commands.artifacts import Artifact
from deploykit.commands.bench import Bench
from deploykit.harness import traces
from deploykit.harness.estimate import estimate_calls
from deploykit.harness.time_budget import TimeBudget
from deploykit.machines import find_target, local
from deploykit.machines.cores import CORES
from tests import graphs
from tests.compiler.running import artifact, side_by_side
from tests.formats.definitions import rounded
from tests.formats.test_products import Dense, feeds_of, precisions_of

RATE, UNITS = 48_000, 24


def sound(length):
    return {"x": np.float32(np.random.default_rng(length).normal(size=(length, 1, 1)))}


@pytest.fixture(scope="module")
def pedal(tmp_path_factory):
    """An LSTM that takes sound sample by sample, and its artifact for a target."""
    folder = tmp_path_factory.mktemp("pedal")
    text = f"g (float[T, 1, 1] x) => (float[T, 1, 1, {UNITS}] y) {{ [cell] y = LSTM<hidden_size = {UNITS}>(x, W, R) }}"
    onnx.save(graphs.parse(text, {"W": (1, 4 * UNITS, 1), "R": (1, 4 * UNITS, UNITS)}), folder / "net.onnx")
    model = deploykit.export(folder / "net.onnx", folder / "pedal.onnx", sample_rate=RATE).path
    return cache(lambda target: deploykit.compile(model, folder / target, target=target).artifact if target else model)


def estimated(artifact, samples, core):
    chosen = Artifact.at(artifact)
    return estimate_calls(traces.Tracer(chosen.folder, chosen.manifest), chosen.samples(samples)[0], CORES[core], 100)


def test_a_trace_has_the_instructions_that_the_board_counts(pedal):
    counted = deploykit.bench(pedal("cortex-m4"), [sound(20), sound(50)])
    traced = estimated(pedal("cortex-m4"), [sound(20), sound(50)], "cortex-m4")
    assert traced.traced == 1
    assert traced.instructions == pytest.approx(counted.counts.instructions, abs=10)
    assert traced.most_instructions == pytest.approx(counted.counts.most_instructions, abs=10)
    # Each of the recurrence's multiply-adds takes 3 cycles, and its weight's load at least 1.
    assert counted.estimate.cycles > max(35 * 4 * UNITS**2 * (3 + 1), 1.3 * counted.counts.instructions)


def test_a_board_that_is_not_here_gets_an_estimate_by_layer(built, cli):
    result = built.targets[0].benchmark
    estimate, counts = result.estimate, result.counts
    assert (estimate.core, counts.place.kind, counts.exact) == ("cortex-a76", "emulator", True)
    assert estimate.seconds == pytest.approx(estimate.cycles / estimate.megahertz / 1e6)
    assert counts.instructions / 4 < estimate.cycles < estimate.most_cycles
    assert estimate.kernels[0].node == "recurrent" and 0.95 < sum(each.share for each in estimate.kernels) < 1
    assert built.targets[1].benchmark.estimate is None
    page = built.report.read_text(encoding="utf-8")
    assert "A call, by estimate" in page and "This is no measurement" in page


def test_an_estimate_is_added_to_a_measurement_on_request(pedal, cli, tmp_path):
    np.savez(tmp_path / "clip.npz", **sound(30))
    said = cli("bench", pedal("x86-64-v3"), "--data", tmp_path, "--seconds", 0.01, "--estimate", "--profile")
    assert re.search(r"Estimate for a \S+ at \d+ MHz, not a measurement", said)
    assert "Kernels by estimate" in said and "of real time, which takes" in said


def test_a_call_that_overflows_the_log_is_scaled_from_what_fits(pedal, monkeypatch):
    whole = deploykit.bench(pedal("cortex-m4"), [sound(400)]).estimate
    monkeypatch.setattr(traces, "MOST_LOG_BYTES", 3_000_000)
    scaled = deploykit.bench(pedal("cortex-m4"), [sound(400)]).estimate
    assert scaled.traced < 0.5 < whole.traced and scaled.cycles == pytest.approx(whole.cycles, rel=0.05)


@pytest.mark.slow
def test_kernels_that_the_log_does_not_reach_are_not_taken_to_be_faster(monkeypatch):
    random = np.random.default_rng(0)
    shapes = {"int8x15": (16, 2048), "fp32": (32, 2048), "int8sparse": (128, 128)}
    values = {precision: random.normal(size=shape) for precision, shape in shapes.items()}
    values["int8sparse"] *= np.kron(random.random((32, 16)) < 0.25, np.ones((4, 8)))
    layers = [Dense(random, rounded(precision, each, 0), rows=24) for precision, each in values.items()]
    folder = artifact(side_by_side([each.model for each in layers]), "cortex-m4", precisions=precisions_of(layers))
    whole = deploykit.bench(folder, [feeds_of(layers)]).estimate
    monkeypatch.setattr(traces, "MOST_LOG_BYTES", 5_000_000)
    scaled = deploykit.bench(folder, [feeds_of(layers)], profile=True).estimate
    assert {kernel.precision for kernel in scaled.kernels} == set(shapes)
    assert scaled.traced < 0.3 and whole.traced == 1 and 1 <= scaled.cycles / whole.cycles < 1.3


def test_code_that_qemu_cannot_run_is_scaled_from_a_stand_in(pedal, tmp_path):
    (tmp_path / "wide.toml").write_text('base = "x86-64-v3"\nisa = "avx512-vnni"')
    folder = deploykit.compile(pedal(None), tmp_path / "wide", target=tmp_path / "wide.toml").artifact
    result = Bench(Artifact.at(folder), None, 0.01, always_estimates=True, with_peers=False).run([sound(30)])
    narrow = estimated(pedal("x86-64-v3"), [sound(30)], result.estimate.core)
    assert result.estimate.traced == 0 and narrow.cycles / 3 < result.estimate.cycles < 1.2 * narrow.cycles
    assert "the estimate is scaled from that for avx2" in " ".join(result.notes)


def test_this_machine_s_time_is_not_that_of_a_target_with_another_clock(pedal, monkeypatch):
    monkeypatch.setattr(local, "host_core", lambda: CORES["znver3"])
    chosen = Artifact.at(pedal("x86-64-v3"))
    slow = chosen.manifest.target.model_copy(update={"megahertz": 1})
    bench = Bench(Artifact(chosen.folder, chosen.manifest.model_copy(update={"target": slow})), None, 0.01)
    result = replace(bench, with_peers=False).run([sound(30)], TimeBudget.stated("100%"))
    assert not result.own_speed and result.time_check.verdict == "FAIL" and "at 1 MHz" in result.time_check.finding


def test_one_thread_s_estimate_fails_no_budget_that_all_threads_might_keep():
    verdicts = [TimeBudget.stated("10ms").judged(ms / 1e3, None, "", idle_threads=3).verdict for ms in (9, 39, 41)]
    assert verdicts == ["PASS", "UNCHECKED", "FAIL"]


def test_sound_gets_its_share_of_real_time_and_the_clock_that_it_needs(pedal, monkeypatch):
    monkeypatch.setattr("deploykit.harness.estimate.ALL_WORK", 0)  # only one sample is traced, and all are counted
    estimate = deploykit.bench(pedal("cortex-m4"), [sound(10), sound(14), sound(120)]).estimate
    assert estimate.real_time == pytest.approx(estimate.seconds / 0.001)
    assert estimate.steps_per_second == pytest.approx(48 / estimate.seconds)
    assert estimate.needed_megahertz == pytest.approx(estimate.real_time * 168)
    assert estimate.real_time > 1


def test_max_time_holds_the_largest_sample_to_the_budget(pedal):
    samples = [sound(length) for length in (4, 5, 6, 7, 8, 9, 40)]
    most = deploykit.bench(pedal("cortex-m4"), samples[-1:]).estimate.seconds
    checks = [deploykit.bench(pedal("cortex-m4"), samples, max_time=most * share).time_check for share in (0.9, 1.1)]
    assert [check.verdict for check in checks] == ["FAIL", "PASS"]


def test_a_build_that_misses_real_time_fails(pedal, cli, tmp_path):
    np.savez(tmp_path / "clip.npz", **sound(16))
    options = ["--fp32", "--target", "cortex-m4", "--data", tmp_path / "clip.npz", "--max-time", "100%"]
    said = cli("build", pedal(None), *options, "-o", tmp_path / "out", status=1)
    assert re.search(r"is over budget: it takes \d+% of real time by estimate, on a cortex-m4 at 168 MHz", said)
    assert "<title>FAIL" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


def test_a_share_of_real_time_needs_a_sample_rate(plain, cli):
    assert "`sample_rate`" in cli("bench", plain, "--max-time", "50%", status=2)
    assert "FAIL  time; budget: 1 ns a call" in cli("bench", plain, "--max-time", "1ns", "--seconds", 0.01, status=1)


def test_the_spellings_of_a_time():
    texts = ["0.25ms", " 250 US", "250µs", "250μs", ".00025 s", "2.5e-4", "0.25 msec", "250 microseconds a call"]
    for given in [*texts, 0.00025, np.float32(0.00025), timedelta(microseconds=250)]:
        assert TimeBudget.stated(given) == TimeBudget(pytest.approx(250e-6), False), given
    assert TimeBudget.stated("50 % of real time") == TimeBudget.stated("50%") == TimeBudget(0.5, True)


@pytest.mark.parametrize("given", ["", "0ms", "-1ms", "fast", "8 MHz", "1,5ms", "8m", True, float("nan")])
def test_what_is_no_time_is_refused(given):
    with pytest.raises(DeploykitError, match="such as 8ms"):
        TimeBudget.stated(given)


def test_a_program_that_cannot_list_its_kernels_gets_a_note(pedal, monkeypatch):
    start = subprocess.Popen
    monkeypatch.setattr(
        subprocess,
        "Popen",
        lambda words, **rest: start([word.replace("arg=list", "arg=old") for word in words], **rest),
    )
    result = deploykit.bench(pedal("cortex-m4"), [sound(3)], max_time="1s")
    assert result.counts and not result.estimate and "Compile it again" in result.notes[0]
    assert result.time_check.verdict == "UNCHECKED"


def test_a_target_file_states_its_core_and_clock_and_wait_states(pedal, tmp_path):
    (chip := tmp_path / "chip.toml").write_text(
        'base = "cortex-m4"\nmegahertz = 84\nwait_states = 5\ncore = " Cortex-M4"'
    )
    artifact = deploykit.compile(pedal(None), tmp_path / "chip", target=chip).artifact
    slow, plain = (deploykit.bench(each, [sound(10)]).estimate for each in (artifact, pedal("cortex-m4")))
    assert (slow.megahertz, slow.wait_states) == (84, 5)
    lines = 10 * 4 * UNITS * UNITS * 4 / 16  # of the recurrent weights, which each step reads again
    assert 5 * lines < slow.cycles - plain.cycles < 1.3 * 5 * lines


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ('base = "rk3588"\ncore = "cortex-m4"', "has no core 'cortex-m4'"),
        ('base = "rk3588"\nwait_states = 2', "is for a microcontroller's flash"),
        ('base = "cortex-m4"\nwait_states = -1', "`wait_states`"),
    ],
)
def test_a_core_or_wait_states_that_do_not_fit_are_refused(keys, cause, tmp_path):
    (tmp_path / "chip.toml").write_text(keys)
    with pytest.raises(DeploykitError, match=cause):
        find_target(tmp_path / "chip.toml")
