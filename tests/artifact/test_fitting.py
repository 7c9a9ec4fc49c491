"""--max-ram, and the RAM and flash that a target file states."""

import re

import numpy as np
import pytest

import deploykit
from deploykit import DeploykitError
from deploykit.artifact.manifest import read_manifest
from tests.artifact.subjects import assert_close, expected, run_samples, save, with_weights
from tests.compiler.running import compiled

STACK = """net (float[T, 1, 8] x) => (float[T, 1, 1, 32] y) {
    wide = MatMul(x, A)  first = LSTM<hidden_size = 32>(wide, W, R)  flat = Flatten<axis = 1>(first)
    one = Constant<value_ints = [1]>()  rows = Unsqueeze(flat, one)  y = LSTM<hidden_size = 32>(rows, W, R) }"""
BOTH_WAYS = """net (float[T, 1, 32] x) => (float[T, 2, 1, 1] y) {
    states = RNN<hidden_size = 32, direction = "bidirectional">(x, W, R)  y = MatMul(states, A) }"""


def stack():
    return with_weights(STACK, A=(8, 32), W=(1, 128, 32), R=(1, 128, 32))


def both_ways():
    return with_weights(BOTH_WAYS, A=(32, 1), W=(2, 32, 32), R=(2, 32, 32))


def test_tiles_shrink_no_further_than_they_must_and_the_results_stay(tmp_path):
    source, calls = save(stack(), tmp_path / "net.onnx"), [{"x": np.float32(np.cos(np.arange(808)).reshape(-1, 1, 8))}]
    assert compiled(stack()).workspace_limit > 40_000
    artifact = deploykit.compile(source, tmp_path / "out", max_ram="20kB").artifact
    assert 8_000 < read_manifest(artifact).memory.ram <= 20_000
    assert_close(run_samples(artifact, [calls])[0], expected(source, calls))


def test_a_microcontroller_gets_a_workspace_of_kilobytes_unasked():
    assert compiled(stack(), "cortex-m4").workspace_limit <= 12_000


def test_a_refusal_names_the_least_that_works_and_the_tensor(cli, tmp_path):
    source = save(both_ways(), tmp_path / "net.onnx", limits={"T": 100})
    command = ["compile", source, "-o", tmp_path / "out", "--max-ram"]
    said = " ".join(cli(*command, "10kB", status=2).split())
    assert "the tensor 'states', at 25.6 kB" in said and "lower the [limit] of T" in said
    assert not (tmp_path / "out").exists()
    least = int(re.search(r"--max-ram (\d+)", said)[1])
    cli(*command, least)
    assert read_manifest(tmp_path / "out").memory.ram == least
    assert "manifest.json" not in read_manifest(tmp_path / "out").files


def test_a_workspace_without_a_limit_fits_no_ram(tmp_path):
    with pytest.raises(DeploykitError, match=r"grows with T.*--limit T="):
        deploykit.compile(save(both_ways(), tmp_path / "net.onnx"), tmp_path / "out", max_ram="1MB")


@pytest.mark.parametrize(("key", "cause"), [('ram = "1 KiB"', "1.02 kB of RAM"), ("flash = 9000", "9 kB of flash")])
def test_a_target_file_states_its_memory(tmp_path, key, cause):
    (tmp_path / "chip.toml").write_text(f'base = "host"\n{key}')
    source = save(both_ways(), tmp_path / "net.onnx", limits={"T": 100})
    with pytest.raises(DeploykitError, match=cause):
        deploykit.compile(source, tmp_path / "out", target=tmp_path / "chip.toml")


@pytest.mark.parametrize("command", ["compile", "build"])
def test_a_size_that_is_none_is_refused_before_any_work(cli, project, tmp_path, command):
    assert "takes a size" in cli(
        command, project / "sequence.onnx", "-o", tmp_path / "o", "--max-ram", "lots", status=2
    )
