"""Small models that between them use every part of the C API, and a way to run them on any target."""

import io
import shutil
import subprocess

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from deploykit.artifact import protocol
from deploykit.artifact.manifest import read_manifest
from deploykit.graph.metadata import Metadata
from deploykit.graph.reference import Reference
from deploykit.machines import emulator_command, runs_natively

VOCABULARY, LIMIT = 11, 40
HEAD = '<ir_version: 9, opset_import: ["": 17]>'


def with_weights(text, seed=0, **shapes):
    model, random = onnx.parser.parse_model(HEAD + text), np.random.default_rng(seed)
    for name, shape in shapes.items():
        values = np.float32(random.uniform(-1, 1, shape) * 2 / shape[-1] ** 0.5)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model


def tagger(seed=0):
    """A stream of tokens and features. Its sizes fill no vector, and its first state is not zero."""
    return with_weights(
        """tagger (int64[T, 1] tokens, float[T, 1, 5] x, int32[1] lens, float[1, 1, 37] h)
            => (float[T, 1, 1, 19] y, float[1, 1, 37] hn) {
            embedded = Gather(table, tokens)
            both = Concat<axis = 2>(embedded, x)
            states, hn = GRU<hidden_size = 37, linear_before_reset = 1>(both, W, R, B, lens, h)
            y = MatMul(states, out)
        }""",
        seed,
        table=(VOCABULARY, 30),
        W=(1, 111, 35),
        R=(1, 111, 37),
        B=(1, 222),
        out=(37, 19),
        h=(1, 1, 37),
    )


TAGGER = {"state": {"h": "hn"}, "limits": {"T": LIMIT}}


def tagger_inputs(length, seed=0):
    random = np.random.default_rng(seed)
    return {
        "tokens": random.integers(0, VOCABULARY, (length, 1)),
        "x": random.standard_normal((length, 1, 5), np.float32),
        "lens": np.int32([length]),
    }


def head():
    """No state, an input that may be empty, and an output whose length only the call tells."""
    return with_weights("""head (float[T, 3] x, int64[1] count) => (float[?, 3] y, float total)
        <int64[1] zero = {0}> {
            first = Slice(x, zero, count, zero)
            y = Neg(first)
            total = ReduceSum<keepdims = 0>(x)
        }""")


HEAD_METADATA = {"limits": {"T": LIMIT}, "may_be_empty": ["T"]}


def layer(size):
    return with_weights(
        f"layer (float[T, 1, {size}] x) => (float[T, 1, 1, {size}] y) {{ y = LSTM<hidden_size = {size}>(x, W, R) }}",
        W=(1, 4 * size, size),
        R=(1, 4 * size, size),
    )


def save(proto, path, **metadata):
    """As `export` would have, when there is metadata."""
    model = ir.from_proto(proto)
    if metadata:
        for i, node in enumerate(model.graph):
            node.name = f"node_{i}"
        Metadata(**metadata).store(model)
    ir.save(model, path)
    return path


def expected(path, calls):
    """ONNX Runtime's result for each call, with state fed back."""
    return Reference(ir.load(path)).run_stream(calls)


def assert_close(got, wanted, tolerance=1e-5):
    for have, want in zip(got, wanted, strict=True):
        assert have.keys() == want.keys()
        for name in want:
            np.testing.assert_allclose(have[name], want[name], atol=tolerance, strict=True)


def launcher(target):
    return [] if runs_natively(target) else emulator_command(target)


def run_program(artifact, *arguments, samples=None, launch=None):
    manifest, calls = read_manifest(artifact), io.BytesIO()
    if samples is not None:
        protocol.write_calls(calls, manifest.interface, samples)
    command = [*(launch or launcher(manifest.target)), artifact / manifest.runner, *arguments]
    return subprocess.run(command, input=calls.getvalue(), capture_output=True, timeout=120)


def run_samples(artifact, samples, launch=None):
    done = run_program(artifact, "run", "-", "-", samples=samples, launch=launch)
    assert done.returncode == 0, done.stderr
    return list(protocol.read_results(io.BytesIO(done.stdout), read_manifest(artifact).interface))


def needs(*programs):
    if missing := [str(program) for program in programs if isinstance(program, str) and not shutil.which(program)]:
        pytest.skip(f"needs {', '.join(missing)}")


def tool(*command, **options):
    """A command's output. It must succeed, and the test is skipped if the program is not installed."""
    needs(command[0])
    done = subprocess.run(command, capture_output=True, timeout=300, **options)
    assert done.returncode == 0, done.stdout.decode() + done.stderr.decode()
    return done.stdout.decode()
