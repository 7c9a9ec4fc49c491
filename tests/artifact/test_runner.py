import json
import os
import shutil
import subprocess

import numpy as np
import onnx_ir as ir
import pytest

from deploykit.artifact.manifest import read_manifest
from deploykit.artifact.protocol import CallFailed
from deploykit.artifact.self_test import choose_self_test
from deploykit.artifact.writer import write_artifact
from deploykit.compiler import compile_graph
from deploykit.machines import find_target
from tests.artifact.subjects import HEAD, launcher, run_program, run_samples, tagger_inputs


@pytest.mark.parametrize(("target", "int8"), [("host", False), ("host", True), ("rk3588", True), ("armv7", False)])
def test_the_self_test_travels_with_the_folder(tagger_for, tmp_path, target, int8):
    artifact, shipped = tagger_for(target, int8), tmp_path / "the copy"
    shutil.copytree(artifact / "bin", shipped / "bin")
    command = [*launcher(find_target(target)), shipped / "bin/tagger-run", "--self-test"]
    assert b"bin and self-test folders together" in subprocess.run(command, capture_output=True).stderr
    shutil.copytree(artifact / "self-test", shipped / "self-test")
    done = subprocess.run(command, capture_output=True)
    assert done.returncode == 0
    assert b"a call takes" in done.stdout
    assert done.stdout.endswith(b"tagger: self-test passed\n")


@pytest.mark.parametrize("wrong", [5.0, np.nan])
def test_the_self_test_fails_on_one_wrong_value(tagger, tmp_path, wrong):
    results = shutil.copytree(tagger, tmp_path / "copy") / "self-test/results.bin"
    results.write_bytes(results.read_bytes()[:-4] + np.float32(wrong).tobytes())
    done = run_program(tmp_path / "copy", "--self-test")
    assert done.returncode == 1
    assert done.stdout.endswith(b"WRONG\ntagger: self-test FAILED\n")


@pytest.mark.parametrize(("budget", "diverges_at", "status"), [(25, 10, 0), (25, 2, 1), (60, 10, 1), (60, 40, 0)])
def test_only_a_quantized_sequence_may_diverge(tmp_path, budget, diverges_at, status):
    model = ir.from_onnx_text(HEAD + "negate (int64[40] x) => (int64[40] tokens) { [negate] tokens = Neg(x) }")
    host, x = find_target("host"), np.arange(1, 41)
    stored = choose_self_test([([{"x": x}], [{"tokens": np.where(x <= diverges_at, -x, 0)}])], budget)
    compiled = compile_graph(model, host, "negate")
    write_artifact(tmp_path, compiled, host, "negate", self_test=stored)
    assert run_program(tmp_path, "--self-test").returncode == status


def test_a_failed_call_is_reported_with_its_place(tagger):
    bad = tagger_inputs(2) | {"tokens": np.int64([[0], [99]])}
    with pytest.raises(CallFailed, match="token") as raised:
        run_samples(tagger, [[tagger_inputs(2), bad]])
    assert raised.value.call == 1


def test_bench_takes_whole_passes(tagger):
    samples = [[tagger_inputs(3)] * 2, [tagger_inputs(1)]]
    timing = json.loads(run_program(tagger, "--cores", "0,999", "bench", "-", "0.01", samples=samples).stdout)
    assert timing["calls"] % 3 == 0
    assert 0 < timing["min_ns"] <= timing["median_ns"] <= timing["p99_ns"]
    assert timing["min_ns"] <= timing["slowest_ns"]


@pytest.mark.parametrize("target", ["host", "x86-64-v3", "rk3588", "aarch64", "armv7"])
def test_the_profile_counts_each_kernels_work(tagger_for, target):
    profile = json.loads(run_program(tagger_for(target), "profile", "-", "0", samples=[[tagger_inputs(6)]]).stdout)
    sites = zip(read_manifest(tagger_for(target)).sites, profile["sites"], strict=True)
    recurrent = sum(measured["multiply_adds"] for site, measured in sites if site.kind == "recurrence")
    assert profile["calls"] == 1
    assert recurrent >= 6 * 111 * 37
    limits = profile["limits"]
    assert min(limits["fp32"], limits["int8"], *(level["bytes_per_ns"] for level in limits["bandwidth"])) > 0


def test_bad_files_and_arguments_exit_2(tagger, tmp_path):
    cut, huge = tmp_path / "cut.bin", tmp_path / "huge.bin"
    cut.write_bytes((tagger / "self-test/calls.bin").read_bytes()[:100])
    huge.write_bytes(b"DKCALLS1" + np.int64([1, 2**40]).tobytes())
    cases = {
        b"usage: tagger-run": [],
        b"No such file": ["run", tmp_path / "absent", os.devnull],
        b"does not start with DKCALLS1": ["run", tagger / "manifest.json", os.devnull],
        b"ends in the middle": ["run", cut, os.devnull],
        b"size is out of range": ["run", huge, os.devnull],
        b"No space left": ["run", tagger / "self-test/calls.bin", "/dev/full"],
        b"not a number of seconds": ["bench", tagger / "self-test/calls.bin", "soon"],
    }
    for message, arguments in cases.items():
        done = run_program(tagger, *arguments)
        assert (done.returncode, message in done.stderr) == (2, True), done.stderr
