"""The models of cores, held to their manuals' own examples and to LLVM's independent models."""

import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from deploykit.machines import builtin_names, find_target
from deploykit.machines.cores import CORES, Op, reuse_distances
from deploykit.machines.tracing import Trace, read_log, replay
from deploykit.machines.tracing.pipeline import REAL_SCHEDULER
from deploykit.machines.tracing.qemu_log import CodeBlock
from tests.artifact.subjects import needs

TRIPLES = {
    "aarch64": ["-triple=aarch64", "-mattr=+dotprod"],
    "cortex-m": ["-triple=thumbv8.1m.main", "-mattr=+mve.fp,+dsp"],
    "x86_64": ["-triple=x86_64"],
}
ROUNDS = 200


def cycles_for_a_round(core, text):
    """Of a loop whose own branch is left out."""
    needs("llvm-mc-19")
    core = replace(CORES[core], taken_branch=0)
    architecture = core.architectures[0]
    command = ["llvm-mc-19", *TRIPLES[architecture], "-show-encoding"]
    said = subprocess.run(command, input=text.replace(";", "\n"), text=True, capture_output=True, check=True).stdout
    code = bytes(int(byte, 16) for line in re.findall(r"encoding: \[(.*)\]", said) for byte in line.split(","))
    trace = Trace([CodeBlock(0, code)], np.zeros(2 * ROUNDS, int))
    replayed = replay(trace, architecture, core, np.zeros(2 * ROUNDS, bool))
    assert set(replayed.instructions) == {text.count(";") + 1}
    return replayed.cycles[ROUNDS:].mean() / (REAL_SCHEDULER if core.window else 1)


def for_each(text, count):
    return ";".join(text.replace("@", str(number)) for number in range(count))


@pytest.mark.parametrize(
    ("text", "cycles"),
    [
        ("smlad r0, r1, r2, r0; smlad r0, r1, r3, r0; sxtb16 r1, r4", 3),
        ("ldr r0, [r4]; add r5, r6", 2 + 1),
        ("ldr r0, [r4]; ldr r1, [r4, #4]; ldr r2, [r4, #8]; add r5, r6", 4 + 1),
        ("ldrd r0, r1, [r4]; ldrd r2, r3, [r4, #8]", 3 + 3),
        ("ldm r4!, {r0, r1, r2}; str r0, [r5]", 4 + 1),
        ("vdiv.f32 s0, s1, s2; add r0, r1", 14 + 1),
        ("vfma.f32 s0, s1, s2; vldr s3, [r0]; vldmia r1!, {s4-s7}", 3 + 2 + 5),
    ],
)
def test_the_cortex_m4_takes_what_its_manual_says(text, cycles):
    assert cycles_for_a_round("cortex-m4", text) == cycles


@pytest.mark.parametrize(
    ("core", "text", "cycles"),
    [
        # The peaks that cpufp measured on an RK3588 and an RK3399.
        ("cortex-a76", for_each("sdot v@.4s, v30.16b, v31.4b[0]", 16), 8),
        ("cortex-a55", for_each("sdot v@.4s, v30.16b, v31.4b[0]", 16), 16),
        ("cortex-a72", for_each("fmla v@.4s, v30.4s, v31.4s", 16), 16),
        ("cortex-a53", for_each("fmla v@.4s, v30.4s, v31.4s", 16), 16),
        # On the Cortex-A55, only a load of 64 bits pairs with a multiply.
        ("cortex-a55", for_each("ldr q2@, [x0]; fmla v@.4s, v30.4s, v31.4s", 8), 24),
        ("cortex-a55", for_each("ldr d2@, [x0]; fmla v@.4s, v30.4s, v31.4s", 8), 8),
        # An accumulator is needed late, and a factor is not.
        ("cortex-a72", "fmla v0.4s, v1.4s, v2.4s", 3),
        ("cortex-a72", "fmla v0.4s, v1.4s, v2.4s; fmla v1.4s, v0.4s, v2.4s", 14),
        # A store's address goes on without its data.
        ("cortex-a76", "ldr d1, [x0, #800]; fadd d0, d0, d1; str d0, [x0], #8", 2),
        # Helium overlaps a load with a multiply, but not two multiplies.
        ("cortex-m55", "vldrb.u8 q0, [r0], #16; vmlava.s8 r2, q0, q1", 2),
        ("cortex-m55", "vmlava.s8 r4, q0, q1; vmlava.s8 r2, q0, q1", 4),
        # A spilled sum goes through memory.
        ("znver3", "vaddps 32(%rsp), %ymm1, %ymm0; vmovaps %ymm0, 32(%rsp)", 12),
    ],
)
def test_rates_and_chains(core, text, cycles):
    assert cycles_for_a_round(core, text) == pytest.approx(cycles, abs=0.1)


@pytest.mark.parametrize(
    ("core", "model", "text"),
    [
        (
            "cortex-a76",
            "neoverse-n1",
            for_each("ldr q2@, [x0]; ushr v2@.16b, v2@.16b, #4; sdot v@.4s, v2@.16b, v31.16b", 8),
        ),
        ("cortex-a76", "neoverse-n1", for_each("ldr d2@, [x0]; fcvtl v2@.4s, v2@.4h; fmla v@.4s, v2@.4s, v31.4s", 8)),
        ("znver3", "znver3", for_each("vfmadd231ps (%rax), %ymm15, %ymm@", 12)),
        ("skylake", "skylake", for_each("vpmaddubsw (%rax), %ymm15, %ymm14; vpaddw %ymm14, %ymm@, %ymm@", 8)),
    ],
)
def test_an_inner_loop_takes_about_what_llvm_says(core, model, text):
    needs("llvm-mca-19")
    command = ["llvm-mca-19", f"-mtriple={CORES[core].architectures[0]}", f"-mcpu={model}", f"-iterations={ROUNDS}"]
    said = subprocess.run(command, input=text.replace(";", "\n"), text=True, capture_output=True, check=True).stdout
    theirs = int(re.findall(r"Total Cycles:\s+(\d+)", said)[0]) / ROUNDS
    assert cycles_for_a_round(core, text) == pytest.approx(theirs, rel=0.25)


def test_every_target_has_a_core_that_times_every_operation():
    for name in builtin_names():
        core = (target := find_target(name)).core_model
        assert target.architecture.name in core.architectures, name
        assert all(core.cost(op).busy > 0 for op in Op)


def test_data_comes_from_the_cache_that_holds_all_that_was_read_between():
    core = CORES["cortex-a76"]
    times = [core.loading(1000, distance) for distance in (30e3, 300e3, 2e6, 100e6)]
    assert times == pytest.approx([0, 1000 / 20, 1000 / 12, 1000 / 6], rel=0.05)
    assert list(reuse_distances("abbc", {"a": 1, "b": 10, "c": 100})) == [110, 101, 0, 11]


def test_wait_states_cost_each_line_of_flash_that_no_cache_holds():
    m4, m7 = (CORES[name].with_wait_states(5) for name in ("cortex-m4", "cortex-m7"))
    assert (m4.loading(1600, 1600), m7.loading(1600, 1600)) == (500, 0)
    assert m7.loading(1600, 1e7) == pytest.approx(250, rel=0.01)
    assert CORES["cortex-m4"].loading(1600, 1e7) == 0


@pytest.mark.parametrize(
    "listing",
    [
        b"0x00001000:  b580       push     {r7, lr}\n0x00001002:  fb20 0001  .byte    0x20\n",
        b"0x00001000:  \nOBJD-T: 80b520fb0100\n",
    ],
    ids=["with a disassembler", "without"],
)
def test_a_log_gives_the_bytes_and_only_the_blocks_that_the_first_thread_ran(listing):
    ran = b"Trace %d: 0x7f00 [00000000/00001000/00000130/ff020200] \n"
    stopped = b"Stopped execution of TB chain before 0x7f00 [00001000] \n"
    trace = read_log(b"----------------\nIN: \n" + listing + b"\n" + ran % 0 + ran % 1 + ran % 0 + stopped + ran % 0)
    assert trace.blocks == [CodeBlock(0x1000, bytes.fromhex("80b520fb0100"))]
    assert trace.order.tolist() == [0, 0]


def test_a_name_that_qemu_reuses_after_a_new_thread_means_each_block_in_turn():
    block = b"----------------\nIN: \n0x%x:  d503201f  nop\n\nTrace 0: 0x7f00 [0/%x/0/0] \n"
    assert read_log(block % (0x10, 0x10) + block % (0x20, 0x20)).starts.tolist() == [0x10, 0x20]
