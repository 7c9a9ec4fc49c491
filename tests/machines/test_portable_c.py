"""The target `c`: source that any C99 compiler takes, with nothing undefined in it."""

import re
import shutil
import subprocess

import numpy as np
import pytest

import deploykit
from deploykit import DeploykitError
from deploykit.artifact.binding import check_inputs
from deploykit.artifact.manifest import read_manifest
from deploykit.artifact.protocol import CallFailed
from tests.artifact.subjects import needs, run_samples, tagger_inputs, tool
from tests.artifact.test_text import RULES, exported
from tests.compiler.running import artifact, parse, run

STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-Iinclude"]
SANITIZED = ["-O1", "-fsanitize=undefined,address,float-cast-overflow", "-fno-sanitize-recover=all"]
# One call. Each tensor has exactly its own bytes, and the workspace starts at an odd address.
CALLER = """#include <stdio.h>
#include <stdlib.h>
#include "NAME.h"
int main(void) {
    const int64_t sizes[] = {SIZES 0};
    const size_t bytes[] = {BYTES}, count = sizeof bytes / sizeof *bytes;
    void *tensors[sizeof bytes / sizeof *bytes];
    int64_t dims[64];
    NAME_call call = {NULL, NULL, 0, sizes, tensors, dims, NULL, NULL};
    if (NAME_plan(sizes, &call.workspace_size, dims)) return 1;
    call.workspace = (char *)malloc(call.workspace_size + 1) + 1;
    START
    for (size_t i = 0; i < count; i++) tensors[i] = malloc(bytes[i]);
    for (size_t i = 0; i < INPUTS; i++) if (!fread(tensors[i], bytes[i], 1, stdin)) return 2;
    if (NAME_invoke(&call)) return 3;
    for (size_t i = INPUTS; i < count; i++) fwrite(tensors[i], bytes[i], 1, stdout);
    fflush(stdout);
    _Exit(0);
}"""


def sources(folder):
    return sorted(folder.glob("src/*.c"))


def by_gcc(folder, scratch, feeds, like, *options):
    """The results of one call, from the artifact's source. `like` gives their shapes."""
    manifest = read_manifest(folder)
    inputs, sizes = check_inputs(manifest.interface.model_dump(), feeds)
    words = {
        "START": "static NAME_state state; NAME_reset(call.state = &state);" * bool(manifest.interface.states),
        "SIZES": "".join(f"{size}, " for size in sizes),
        "BYTES": ", ".join(str(array.nbytes) for array in (*inputs.values(), *like.values())),
        "INPUTS": str(len(inputs)),
        "NAME": manifest.name,
    }
    text = CALLER
    for word, replacement in words.items():
        text = text.replace(word, replacement)
    (scratch / "caller.c").write_text(text)
    tool("gcc", *STRICT, *options, scratch / "caller.c", *sources(folder), "-lm", "-o", scratch / "caller", cwd=folder)
    given = b"".join(array.tobytes() for array in inputs.values())
    done = subprocess.run([scratch / "caller"], input=given, capture_output=True, timeout=60, check=False)
    assert done.returncode == 0, done.stderr.decode()
    ends = np.cumsum([array.nbytes for array in like.values()])
    return {
        name: np.frombuffer(done.stdout[end - array.nbytes : end], array.dtype).reshape(array.shape)
        for (name, array), end in zip(like.items(), ends, strict=True)
    }


@pytest.mark.parametrize(
    ("int8", "options"), [(False, ["-std=gnu99", "-fsigned-char"]), (True, ["-funsigned-char"])], ids=["fp32", "int8"]
)
@pytest.mark.slow
def test_a_model_runs_under_the_sanitizers(tagger_for, tmp_path, int8, options):
    feeds = tagger_inputs(5)
    ((wanted,),) = run_samples(tagger_for("host", int8), [[feeds]])
    got = by_gcc(tagger_for("c", int8), tmp_path, feeds, wanted, *SANITIZED, *options)
    assert abs(wanted["y"]).max() > 0.1
    np.testing.assert_allclose(got["y"], wanted["y"], atol=5e-3 if int8 else 1e-5)


def test_an_odd_number_of_narrow_weights_misaligns_nothing(tmp_path):
    random = np.random.default_rng(0)
    x, weights = (np.float32(np.float16(random.standard_normal(shape))) for shape in ((1, 65), (65, 9)))
    model = parse("g (float[1, 65] x) => (float[1, 9] y) { y = MatMul(x, W) }", W=weights)
    folder = artifact(model, "c", precisions={"W": "fp16"})
    got = by_gcc(folder, tmp_path, {"x": x}, {"y": x @ weights}, *SANITIZED, "-std=gnu99")
    assert read_manifest(folder).sites[0].precision == "fp16"
    np.testing.assert_allclose(got["y"], x @ weights, atol=1e-5)


def test_what_c_leaves_undefined_has_the_hosts_result(tmp_path):
    model = parse("""g (int32[6] a, int32[6] b, uint16[6] u, uint64[6] w, float[6] x)
        => (int32[6] sum, int32[6] product, int32[6] ratio, int32[6] negated, uint16[6] square, uint64[6] shifted,
            int32[6] whole, int8[6] small, bool[6] same) {
            sum = Add(a, b)  product = Mul(a, b)  ratio = Div(a, b)  negated = Neg(a)  square = Mul(u, u)
            shifted = BitShift<direction = "LEFT">(w, w)  whole = Cast<to = 6>(x)  small = Cast<to = 3>(a)
            same = Equal(a, a)
        }""")
    feeds = {
        "a": np.int32([2**31 - 1, -(2**31), -(2**31), 7, -7, 200]),
        "b": np.int32([2**31 - 1, -1, -(2**31), 0, 2, 3]),
        "u": np.uint16([65535, 46341, 0, 1, 256, 3]),
        "w": np.uint64([0, 1, 63, 64, 65, 2**64 - 1]),
        "x": np.float32([np.nan, np.inf, -np.inf, 2**31, -3e9, -1.5]),
    }
    (wanted,) = run(artifact(model), [feeds])
    got = by_gcc(artifact(model, "c"), tmp_path, feeds, wanted, *SANITIZED)
    assert {name: array.tolist() for name, array in got.items()} == {n: array.tolist() for n, array in wanted.items()}


def test_constants_keep_every_bit():
    constants = {
        "f": np.float32(1 + 2**-23),
        "tiny": np.float32(2**-126 + 2**-149),
        "d": np.float64(np.pi),
        "n": np.int64(-(2**63) + 1),
    }
    model = parse(
        """g (float x, double y, int64 z) => (float a, float b, double c, int64 e) {
            a = Mul(x, f)  b = Mul(x, tiny)  c = Mul(y, d)  e = Mul(z, n) }""",
        **constants,
    )
    (got,) = run(artifact(model, "c"), [{"x": np.float32(1), "y": np.float64(1), "z": np.int64(1)}])
    assert [array.tobytes() for array in got.values()] == [value.tobytes() for value in constants.values()]


def test_another_makers_compiler_takes_it_and_finds_only_c_in_it(tagger_for, tmp_path):
    folder = shutil.copytree(tagger_for("c", int8=True), tmp_path / "a")
    headers = ["-isystem", "/usr/lib/xtensa-lx106-elf/include"]
    tool("xtensa-lx106-elf-gcc", *headers, *STRICT, "-Os", "-c", *sources(folder), cwd=folder)
    symbols = [line.split()[-2:] for line in tool("nm", *folder.glob("*.o")).splitlines() if " " in line]
    needed = {name for kind, name in symbols if kind == "U" and not name.startswith(("tagger_", "__"))}
    assert needed <= {"memcpy", "memset", "fmaf", "fabsf"}
    assert [name for kind, name in symbols if kind in "bBdDC"] == []
    for source in sources(folder):
        for_others = re.sub(r"#if.*__(GNUC|FAST_MATH)__(?s:.*?)#(else|endif)", "", source.read_text())
        assert not re.search(r"\b_[_A-Z]|#pragma", for_others), source


def test_a_build_that_relaxes_float_arithmetic_is_refused(tagger_for):
    needs("gcc")
    command = ["gcc", "-ffast-math", "-fsyntax-only", *sources(tagger_for("c"))]
    assert "-fno-fast-math" in subprocess.run(command, capture_output=True, text=True, check=False).stderr
    tool(*command, "-fno-fast-math")


def test_another_rounding_mode_is_a_status(tagger_for, tmp_path):
    (tmp_path / "a.c").write_text("""#include <fenv.h>
        #include "tagger.h"
        int main(void) { return tagger_check_cpu() || fesetround(FE_UPWARD) || !tagger_check_cpu(); }""")
    tool(
        "gcc",
        "-Iinclude",
        tmp_path / "a.c",
        *sources(tagger_for("c")),
        "-lm",
        "-o",
        tmp_path / "a",
        cwd=tagger_for("c"),
    )
    tool(tmp_path / "a")


def test_a_tensor_past_32_bits_is_a_status(tmp_path):
    folder = artifact(parse("g (float[N, 1024] x) => (float[N, 1024] y) { y = Neg(x) }"), "c", limits={"N": 1 << 20})
    (tmp_path / "a.c").write_text("""#include "model.h"
        int main(void) { return !model_workspace_size((1 << 19) - 1) || model_workspace_size(1 << 19); }""")
    tool("gcc", "-Iinclude", tmp_path / "a.c", *sources(folder), "-lm", "-o", tmp_path / "a", cwd=folder)
    tool(tmp_path / "a")


def test_an_index_out_of_range_is_a_status(tagger_for):
    with pytest.raises(CallFailed, match="out of range"):
        run_samples(tagger_for("c"), [[tagger_inputs(2) | {"tokens": np.int64([[0], [2**40]])}]])


@pytest.mark.parametrize("kind", ["words", "hashes", "strict"])
def test_the_text_encoder_is_strict_c_too(tmp_path, kind):
    folder = deploykit.compile(exported(tmp_path, *RULES[kind]), tmp_path / "a", target="c").artifact
    assert len(list(folder.glob("src/*_text.c"))) == 1
    for signedness in ("-fsigned-char", "-funsigned-char"):
        tool("gcc", *STRICT, signedness, "-fsyntax-only", *sources(folder), cwd=folder)


def test_bench_does_not_take_the_hosts_time_for_the_chips(tagger_for):
    folder = tagger_for("esp32-s3", int8=True)
    assert deploykit.verify(folder).accuracy.snr > 25
    result = deploykit.bench(folder, seconds=0.01, max_time="1s", profile=True)
    assert any("no profile" in note for note in result.notes)
    assert result.speed.host_build and result.time_check.verdict == "UNCHECKED"
    assert result.memory.library == result.memory.flash


def test_source_that_was_edited_is_not_verified(tagger_for, tmp_path):
    folder = shutil.copytree(tagger_for("c"), tmp_path / "a")
    (folder / "src/tagger_kernels.c").write_text("")
    with pytest.raises(DeploykitError, match=r"tagger_kernels\.c is damaged"):
        deploykit.verify(folder)
