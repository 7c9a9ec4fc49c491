import math
import re
import shutil
import subprocess
from functools import cache
from itertools import product

import numpy as np
import onnx
import pytest

import deploykit
from deploykit import DeploykitError
from deploykit.machines import find_target
from tests import graphs
from tests.artifact.subjects import needs, tool
from tests.compiler.running import artifact, parse, run

CORES = ["cortex-m4", "cortex-m7", "cortex-m33", "cortex-m55"]
NO_FPU = ["cortex-m0plus", "cortex-m3", "rv32imc"]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """A streamed int8 model's artifact for a core."""
    needs("qemu-system-arm")
    folder = tmp_path_factory.mktemp("firmware")
    onnx.save(graphs.step_model(), folder / "step.onnx")
    deploykit.export(folder / "step.onnx", folder / "fp32.onnx", state={"h": "hn"})
    deploykit.quantize(folder / "fp32.onnx", folder / "net.onnx")
    return cache(lambda core: deploykit.compile(folder / "net.onnx", folder / core, target=core).artifact)


def boot(core, firmware):
    command = find_target(core).system.emulator(find_target(core)).running([firmware])
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    return done.returncode, done.stdout + re.sub(r"qemu.*: warning: .*\n", "", done.stderr)


def link(folder, output, *compiler):
    needs(compiler[0])
    inputs = ["-Iinclude", *sorted(folder.glob("example/*.c")), "lib/libnet.a", "-lgcc", "-T", "example/memory.ld"]
    tool(*compiler, "-Os", "-Wall", "-Wextra", "-Werror", "-Wl,--fatal-warnings", *inputs, "-o", output, cwd=folder)
    return output


def edit(path, pattern, replacement):
    text, count = re.subn(pattern, replacement, path.read_text())
    assert count == 1
    path.write_text(text)


def gcc(core, abi="hard"):
    if core.startswith("rv32"):
        return ["riscv64-unknown-elf-gcc", f"-march={core}", f"-mabi={abi}", "-ffreestanding", "-nostdlib"]
    return ["arm-none-eabi-gcc", "-mthumb", f"-mcpu={core}", f"-mfloat-abi={abi}", "-nostartfiles"]


@pytest.mark.parametrize("core", [*CORES, *(pytest.param(x, marks=pytest.mark.slow) for x in [*NO_FPU, "rv32imafc"])])
def test_each_core_verifies(library, core):
    assert deploykit.verify(library(core)).accuracy.snr > 25
    assert boot(core, library(core) / "bin/net-run.elf") == (0, "net: self-test passed\n")


ABIS = ["softfp", "hard", "hard", "softfp", "soft", "soft", "ilp32", "ilp32f"]


@pytest.mark.parametrize(("core", "abi"), [*zip([*CORES, *NO_FPU, "rv32imafc"], ABIS, strict=True)])
def test_gcc_links_the_example_without_a_warning(library, tmp_path, core, abi):
    firmware = link(library(core), tmp_path / "a.elf", *gcc(core, abi))
    assert boot(core, firmware) == (0, "self-test passed\nnet_step succeeded\n")


@pytest.mark.parametrize("core", ["cortex-m55", "rv32imc"])
def test_the_example_builds_with_cmake(library, tmp_path, core):
    needs("make", gcc(core)[0])
    tool("cmake", "-S", library(core) / "example", "-B", tmp_path, "--toolchain", "toolchain.cmake")
    tool("cmake", "--build", tmp_path)
    assert boot(core, tmp_path / "firmware.elf")[0] == 0


def test_a_linker_script_moves_the_weights_to_ram(library, tmp_path):
    script = shutil.copytree(library("cortex-m4"), tmp_path / "net") / "example/memory.ld"
    edit(script, r"/\* To keep the weights in RAM, add here: (.*) \*/", r"\1")
    firmware = link(tmp_path / "net", tmp_path / "a.elf", *gcc("cortex-m4"))
    assert re.search(r"^2000\w{4} . net_weights$", tool("arm-none-eabi-nm", firmware), re.MULTILINE)
    assert boot("cortex-m4", firmware)[0] == 0


def test_the_self_test_notices_wrong_weights(library, tmp_path):
    firmware = link(library("cortex-m4"), tmp_path / "a.elf", *gcc("cortex-m4"))
    tool("arm-none-eabi-ar", "x", library("cortex-m4") / "lib/libnet.a", "net_weights.o", cwd=tmp_path)
    tool("arm-none-eabi-objcopy", "-O", "binary", "net_weights.o", "weights", cwd=tmp_path)
    weights = (tmp_path / "weights").read_bytes()
    half = len(weights) // 2
    firmware.write_bytes(firmware.read_bytes().replace(weights, weights[:half].ljust(len(weights), b"\0")))
    assert boot("cortex-m4", firmware) == (1, "self-test FAILED\n")


@pytest.mark.parametrize("core", ["cortex-m4", "cortex-m55"])
def test_the_library_needs_almost_nothing_and_keeps_nothing(library, core):
    archive = library(core) / "lib/libnet.a"
    symbols = [line.split()[-2:] for line in tool("arm-none-eabi-nm", archive).splitlines() if " " in line]
    needed = {name for kind, name in symbols if kind == "U" and not name.startswith("net_")}
    assert all(re.fullmatch(r"memcpy|memset|__aeabi_u?l\w+", name) for name in needed)
    assert [name for kind, name in symbols if kind in "bBdDC"] == []
    assert ".f64" not in tool("arm-none-eabi-objdump", "-d", archive)


def test_gccs_own_helpers_are_enough(tmp_path):
    needs("arm-none-eabi-gcc", "qemu-system-arm")
    model = parse("""g (double[N] d, int64[N] n) => (double[N] b, int64[N] c, float[M] p)
        <int64[2] pads = {300, 300}> {
        nd = Cast<to=11>(n)  b = Div(d, nd)
        dn = Cast<to=7>(d)  c = Mod(dn, n)  f = Cast<to=1>(n)  p = Pad(f, pads) }""")
    folder = artifact(model, "cortex-m4")
    (tmp_path / "libc.c").write_text("void memcpy(void) {} void memmove(void) {} void memset(void) {}")
    options = ["-ffreestanding", "-nostdlib", "-Wl,-e,model_run,-u,model_run"]
    tool(*gcc("cortex-m4"), *options, "libc.c", folder / "lib/libmodel.a", "-lgcc", cwd=tmp_path)
    (got,) = run(folder, [{"d": np.float64([7.3]), "n": np.int64([4])}])
    assert (got["b"], got["c"], got["p"][300]) == (7.3 / 4, 3, 4)


@pytest.mark.parametrize(("core", "self_test"), [("cortex-m4", True), ("cortex-m4", False), ("cortex-m55", False)])
def test_an_fpu_that_is_off_is_a_status(library, tmp_path, core, self_test):
    folder = shutil.copytree(library(core), tmp_path / "net")
    edit(folder / "example/startup.c", r"CPACR \|= .*", "")
    if not self_test:
        edit(folder / "example/main.c", r"(?s)int passed;.*?return 1;", "")
    status, said = boot(core, link(folder, tmp_path / "a.elf", *gcc(core, "soft")))
    assert status == 1 and "its FPU is turned off" in said


@pytest.mark.parametrize(("built_for", "core"), [("cortex-m7", "cortex-m4"), ("cortex-m55", "cortex-m33")])
def test_a_lesser_core_is_a_status(library, tmp_path, built_for, core):
    folder = shutil.copytree(library(built_for), tmp_path / "net")
    shutil.copy(library(core) / "example/memory.ld", folder / "example")
    status, said = boot(core, link(folder, tmp_path / "a.elf", *gcc(core)))
    assert status == 1 and "lacks instructions" in said


def test_bench_counts_instructions_and_memory(library, cli):
    folder = library("cortex-m4")
    result = deploykit.bench(folder, profile=True)
    counts, memory = result.counts, result.memory
    assert 0 < counts.instructions - sum(kernel.instructions for kernel in counts.kernels) < 400
    assert result.estimate.seconds == pytest.approx(result.estimate.cycles / 168e6)
    assert 0 < memory.stack_measured <= memory.stack
    assert memory.ram == memory.workspace + memory.state + memory.stack < 6000
    assert f"{counts.instructions:,} on average" in (printed := cli("bench", folder, "--profile"))
    assert "Estimate" in printed and "168 MHz" in printed


@pytest.mark.parametrize("core", ["cortex-m0plus", "rv32imc"])
def test_other_boards_count_instructions_and_stack_too(library, core):
    result = deploykit.bench(library(core), profile=True)
    assert 0 < result.counts.instructions - sum(kernel.instructions for kernel in result.counts.kernels) < 800
    assert 0 < result.memory.stack_measured <= result.memory.stack


def test_python_cannot_load_a_firmware_library(library):
    with pytest.raises(DeploykitError, match="built for cortex-m4"):
        deploykit.load(library("cortex-m4"))


def test_a_function_of_doubles_is_refused_by_name():
    with pytest.raises(DeploykitError, match="would call atan, which cortex-m4 does not provide"):
        artifact(parse("g (double[2] x) => (double[2] y) { y = Atan(x) }"), "cortex-m4")


def test_integers_keep_64_bits_where_indices_have_32():
    model = parse("g (int64 start, int64 stop) => (int64[N] y) { y = Range(start, stop, one) }", one=np.int64(1))
    (got,) = run(artifact(model, "cortex-m4"), [{"start": np.int64(1 << 35), "stop": np.int64((1 << 35) + 3)}])
    assert got["y"].tolist() == [(1 << 35) + i for i in range(3)]


def test_a_sum_of_everything_needs_no_vectors():
    model = parse("g (float[3, 5] x) => (float y) { y = ReduceSum<keepdims = 0>(x) }")
    (got,) = run(artifact(model, "cortex-m4"), [{"x": np.arange(15, dtype=np.float32).reshape(3, 5)}])
    assert got["y"] == 105


@pytest.mark.parametrize(("core", "abi"), [("cortex-m0plus", "soft"), ("cortex-m4", "hard"), ("rv32imc", "ilp32")])
def test_a_firmware_links_no_double(core, abi, tmp_path):
    """gcc's helpers between floats and 64-bit integers would bring them in."""
    functions = ["Sin", "Tan", "Asin", "Cosh", "Log", "Sqrt", "Erf", "Round", "Softmax", "ReduceMean"]
    chain = " ".join(f"y{i + 1} = {function}(y{i})" for i, function in enumerate(functions))
    text = f"""g (float[N] y0, int64[N] n, uint64[N] u, float stop, float step)
        => (float[] y, float[] of_n, float[] of_u, int64[] to_n, uint64[] to_u, float[] steps, float[] sums) {{
        {chain} y = Pow(y0, y10)  sums = CumSum(y0, zero)  steps = Range(first, stop, step)
        of_n = Cast<to = 1>(n)  of_u = Cast<to = 1>(u)  to_n = Cast<to = 7>(of_n)  to_u = Cast<to = 13>(of_u) }}"""
    first = float(np.float32(0.3))
    folder = artifact(parse(text, zero=0, first=np.float32(first)), core)
    needs(gcc(core)[0])
    options = ["-ffreestanding", "-nostdlib", "-Wl,-e,model_run,-u,model_run,--unresolved-symbols=ignore-all"]
    tool(*gcc(core, abi), *options, folder / "lib/libmodel.a", "-lgcc", cwd=tmp_path)
    symbols = tool("nm", tmp_path / "a.out")
    assert "deploykit_sinf" in symbols and not re.findall(r"__\w*df\w*|__aeabi_(?:d|\w+2d)\w*", symbols)

    random = np.random.default_rng(0)
    n = np.int64(
        [0, -1, 2**60 + 2**36, 2**60 + 2**36 + 1, -(2**63), *random.integers(-(2**62), 2**62, 62) >> range(62)]
    )
    u = abs(n).astype(np.uint64) + np.uint64(2**62) * (n % 2 == 1)
    same = {"y0": np.ones(len(n), np.float32), "n": n, "u": u}
    ranges = [(2, 0.5), (0.25, 0.5), (-3, -0.5), *product([2, 8, 11], [0.01, 0.1, 0.7, 1 / 3, -0.01])]
    results = run(folder, [same | {"stop": np.float32(stop), "step": np.float32(step)} for stop, step in ranges])
    counts = [max(math.ceil((stop - first) / float(np.float32(step))), 0) for stop, step in ranges]
    assert [len(got["steps"]) for got in results] == counts and results[0]["steps"] == pytest.approx(
        [0.3, 0.8, 1.3, 1.8]
    )
    for name, integers in (("n", n), ("u", u)):
        np.testing.assert_array_equal(results[0][f"of_{name}"], floats := integers.astype(np.float32))
        np.testing.assert_array_equal(results[0][f"to_{name}"], floats.astype(integers.dtype))
