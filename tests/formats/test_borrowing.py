"""A library with kernels for several instruction sets, over one copy of the weights."""

from dataclasses import replace

import numpy as np
import pytest

from deploykit.artifact.writer import write_artifact
from deploykit.machines import ISAS, find_target, host_isas
from deploykit.machines.isa.base import CpuCheck
from tests.artifact.subjects import needs, run_samples
from tests.compiler.running import compiled, run, side_by_side
from tests.compiler.spelled_vnni import without_vnni
from tests.formats.definitions import TOP_LEVELS
from tests.formats.test_products import assert_products, feeds_of, ordinary, precisions_of, worst_case

random = np.random.default_rng(0)
LAYERS = [ordinary(random, precision, 130, 70, rows=5) for precision in TOP_LEVELS if precision != "int8grouped"]
LAYERS += [worst_case(random, precision, 200, 127) for precision in ("int8", "int8acc16")]


def layers_for(target):
    return compiled(side_by_side([layer.model for layer in LAYERS]), target, precisions=precisions_of(LAYERS))


def test_arm_takes_the_dot_product_only_where_there_is_one(tmp_path):
    needs("qemu-aarch64")
    (path := tmp_path / "board.toml").write_text('base = "aarch64"\nfaster_isas = ["NEON-dot"]')
    made = layers_for(path)
    assert "sdot" not in made.assembly and made.weights == layers_for("aarch64").weights

    def results(name, made):
        write_artifact(tmp_path / name, made, find_target(path), "model")
        qemu = [["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", core] for core in ("cortex-a53", "cortex-a76")]
        return [run_samples(tmp_path / name, [[feeds_of(LAYERS)]], launch)[0][0] for launch in qemu]

    old, new = results("whole", made)
    assert_products(old, LAYERS)
    assert_products(new, LAYERS)

    spoiled = {"neon-dot": made.faster_assembly["neon-dot"].replace("sdot", "udot")}
    old, new = results("spoiled", replace(made, faster_assembly=spoiled))
    assert_products(old, LAYERS)
    with pytest.raises(AssertionError):
        assert_products(new, LAYERS)


@pytest.mark.parametrize(("isa", "stand_in"), [("avx-vnni", "avx2"), ("avx512-vnni", "avx512")])
def test_vnni_reads_the_weights_of_avx2(tmp_path, monkeypatch, isa, stand_in):
    if stand_in not in host_isas():
        pytest.skip(f"this machine lacks {stand_in}")
    (path := tmp_path / "pc.toml").write_text(f'base = "x86-64-v3"\nfaster_isas = ["{isa}"]')
    made = layers_for(path)
    assert "vpdpbusd" in made.faster_assembly[isa] and made.weights == layers_for("x86-64-v3").weights
    if isa not in host_isas():
        made = replace(made, faster_assembly={isa: without_vnni(made.faster_assembly[isa])})
        monkeypatch.setitem(ISAS, isa, replace(ISAS[isa], cpu_check=CpuCheck()))
    # Of AVX2's kernels, only the one for 15-bit activations may run.
    made = replace(made, assembly=made.assembly.replace("\tvpmaddubsw", "\tud2 #"))
    write_artifact(tmp_path / "out", made, find_target(path), "model")
    assert_products(run(tmp_path / "out", [feeds_of(LAYERS)])[0], LAYERS)
