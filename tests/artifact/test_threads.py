import sys
from pathlib import Path

import numpy as np

import deploykit
from deploykit.artifact.manifest import read_manifest
from tests.artifact.subjects import assert_close, expected, run_samples, tool

INPUTS = {"x": np.random.default_rng(0).standard_normal((9, 1, 256), np.float32)}


def test_two_threads_give_one_threads_bytes(threaded):
    source = threaded.with_name("layer.onnx")
    alone = deploykit.load(deploykit.compile(source, threaded.with_name("one")).artifact).run(INPUTS)
    assert_close([alone], expected(source, [INPUTS]))
    assert read_manifest(threaded).threads == 2
    np.testing.assert_array_equal(deploykit.load(threaded).run(INPUTS)["y"], alone["y"])
    np.testing.assert_array_equal(run_samples(threaded, [[INPUTS]])[0][0]["y"], alone["y"])


def test_the_pool_keeps_its_promises(threaded, tmp_path):
    source, library = Path(__file__).with_name("pool_user.c"), threaded / "lib/liblayer_pool.a"
    tool("gcc", source, f"-I{threaded}/include", library, "-pthread", "-o", tmp_path / "pool")
    assert tool(tmp_path / "pool") == "ok\n"


def test_a_forked_child_gets_a_pool_of_its_own(threaded):
    code = """if True:
        import os, signal, sys, numpy as np, deploykit
        model, inputs = deploykit.load(sys.argv[1]), {"x": np.ones((3, 1, 256))}
        before = model.run(inputs)["y"]
        if os.fork():
            print(os.wait()[1])
        else:
            signal.alarm(60)
            os._exit(not np.array_equal(model.run(inputs)["y"], before))"""
    assert tool(sys.executable, "-c", code, threaded) == "0\n"
