import numpy as np

import deploykit
from tests.compiler.running import artifact, parse


def test_denormals_are_flushed_inside_a_call_and_not_after_it():
    model = deploykit.load(artifact(parse("g (float[4] x) => (float[4] y) { y = Mul(x, x) }")))
    x = np.full(4, 1e-20, np.float32)
    # As bits, since a comparison of floats would itself depend on the mode.
    assert not model.run({"x": x})["y"].view(np.int32).any()
    assert (x * x).view(np.int32).all()
