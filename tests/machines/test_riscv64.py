import subprocess

import numpy as np
import onnx
import pytest

import deploykit
from deploykit.machines import emulator_command, find_target
from deploykit.machines.isa.riscv import LONGEST_VECTOR_BYTES, RISCV64
from tests import graphs
from tests.compiler import running


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    """Runs a streamed int8 model's self-test on the core that qemu's options describe."""
    qemu, _, _, *libc = emulator_command(find_target("riscv64"))
    folder = tmp_path_factory.mktemp("riscv64")
    onnx.save(graphs.step_model(), folder / "step.onnx")
    deploykit.export(folder / "step.onnx", folder / "fp32.onnx", state={"h": "hn"})
    deploykit.quantize(folder / "fp32.onnx", folder / "net.onnx")
    artifact = deploykit.compile(folder / "net.onnx", folder / "net", target="riscv64").artifact
    assert np.isfinite(snr := deploykit.verify(artifact).accuracy.snr) and snr > 25

    def run(cpu):
        command = [qemu, "-cpu", cpu, *libc, artifact / "bin/net-run", "--self-test"]
        return subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)

    return run


@pytest.mark.parametrize("bits", [128, 256, 512, 1024])
def test_results_are_right_at_any_vector_length(runner, bits):
    """What the specification leaves open, past a vector's end, is filled with ones."""
    done = runner(f"rv64,v=true,vext_spec=v1.0,vlen={bits},rvv_ta_all_1s=true,rvv_ma_all_1s=true")
    assert done.returncode == 0 and "self-test passed" in done.stdout


def test_a_core_without_vectors_is_a_status(runner):
    done = runner("rv64,v=false")
    assert done.returncode > 0 and "lacks instructions" in done.stderr


def test_the_stack_has_room_for_large_frames_and_long_vectors():
    large = "\taddi\tsp, sp, -2032\n\tsd\tra, 8(sp)\n\tlui\ta0, 2\n\taddi\ta0, a0, -16\n\tsub\tsp, sp, a0\n"
    vectors = "\tcsrr\ta2, vlenb\n\tli\ta3, 46\n\tmul\ta2, a2, a3\n\tsub\tsp, sp, a2\n\tandi\tsp, sp, -64\n"
    assert RISCV64.stack_bytes(large + vectors) == 2032 + 8176 + 46 * LONGEST_VECTOR_BYTES + 64


def test_floats_are_truncated_to_integers_of_each_width_and_later_sums_round_to_nearest():
    model = running.parse(
        """g (float[64] x) => (int8[64] a, int32[64] b, int64[64] c, float[64] y) {
            a = Cast<to=3>(x)  b = Cast<to=6>(x)  c = Cast<to=7>(x)  whole = Cast<to=1>(b)  y = Add(whole, x)
        }"""
    )
    x = np.float32(np.linspace(-100, 100, 64))
    (got,) = running.run(running.artifact(model, "riscv64"), [{"x": x}])
    np.testing.assert_equal(got, {"a": np.int8(x), "b": np.int32(x), "c": np.int64(x), "y": np.trunc(x) + x})
