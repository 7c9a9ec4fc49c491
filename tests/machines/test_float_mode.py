import numpy as np
import pytest

import deploykit
from deploykit.artifact.manifest import read_manifest
from deploykit.machines import Toolchain
from tests.artifact.subjects import launcher, tool
from tests.compiler.running import artifact, parse

# Three values, so that scalar code computes them too: ARMv7's vectors flush denormals in any mode.
MODEL = "g (float[3] x) => (float[3] y) { y = Mul(x, x) }"
CALLER = r"""
#include <fenv.h>
#include <stdio.h>
#include "model.h"
static char workspace[MODEL_WORKSPACE_SIZE];
int main(void) {
    volatile float tiny = 1e-20f, inexact = 1 + 0x1p-23f;
    float x[3] = {tiny, inexact, tiny};
    union { float values[5]; unsigned bits[5]; } y;
    fesetround(FE_UPWARD);
    if (model_run(workspace, sizeof workspace, x, y.values)) return 1;
    y.values[3] = tiny * tiny, y.values[4] = inexact * inexact;
    for (int i = 0; i < 5; i++) printf("%u ", y.bits[i]);
}
"""


def test_denormals_are_flushed_inside_a_call_and_not_after_it():
    x = np.full(3, 1e-20, np.float32)
    # As bits, since a comparison of floats would itself depend on the mode.
    assert not deploykit.load(artifact(parse(MODEL))).run({"x": x})["y"].view(np.int32).any()
    assert (x * x).view(np.int32).all()


@pytest.mark.parametrize("target", ["x86-64-v3", "aarch64", "armv7"])
def test_a_call_has_a_mode_of_its_own_and_restores_the_callers(target, tmp_path):
    folder = artifact(parse(MODEL), target)
    toolchain = Toolchain(read_manifest(folder).target, tmp_path)
    (tmp_path / "main.c").write_text(CALLER)
    program = toolchain.link_program("main", ["main.c", folder / "lib/libmodel.a"], f"-I{folder}/include")
    *inside, denormal, rounded_up = map(int, tool(*launcher(toolchain.target), program).split())

    nearest = int(np.float32(1 + 2**-22).view(np.uint32))
    assert inside == [0, nearest, 0]
    assert denormal > 0 and rounded_up == nearest + 1
