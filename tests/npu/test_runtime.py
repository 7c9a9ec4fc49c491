"""A real artifact's calls into a made-up librknnrt.so, which behaves as boards are reported to."""

import subprocess

import numpy as np
import onnx_ir as ir
import pytest

import deploykit
from deploykit import DeploykitError
from deploykit.artifact.writer import write_artifact
from deploykit.compiler import compile_graph
from deploykit.harness.devices import open_device
from deploykit.harness.program import RunnerProgram
from deploykit.machines import Toolchain, find_target
from deploykit.npu.made_up import fp32_runner, known_answer
from deploykit.npu.offload import NpuPart, board_advice
from deploykit.npu.sources import model_file, regions_source
from deploykit.npu.split import split
from tests.npu.graphs import feeds, parse

RUNTIME = r"""
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#pragma GCC visibility push(default)
int rknn_init(uintptr_t *context, void *model, uint32_t bytes, uint32_t flags, void *extension) {
    puts("W RKNN: a warning on standard output");
    if (!(flags & 0x2000)) return fputs("the app was reniced\n", stderr), -1;
    if (strcmp(getenv("VERSION"), "1.4.0")) return 0;
    return fputs("E RKNN: Invalid RKNN model version 6\nE RKNN: load model failed!\n", stderr), -6;
}
int rknn_query(uintptr_t context, int question, uint32_t *answer, uint32_t bytes) {
    if (question == 5) strcpy((char *)answer, getenv("VERSION")), strcpy((char *)answer + 256, "0.9.8");
    else if (question == 0) answer[0] = answer[1] = 1;
    else strcpy((char *)(answer + 18), question == 1 ? "in0" : "out0"), answer[18 + 64] = 256;
    return 0;
}
int rknn_run(void) { return puts("W RKNN: another"), fflush(stdout); }
static float held[256];
int rknn_inputs_set(uintptr_t context, uint32_t count, float **input) { return !memcpy(held, input[1], sizeof held); }
int rknn_outputs_get(uintptr_t context, uint32_t count, float **output) {
    const char *fault = getenv("FAULT");
    for (int i = 0; i < 256; i++) output[1][i] = 1.01f * held[*fault == 's' && i >= 224 ? 255 - i : i];
    if (*fault == 'n') output[1][7] = __builtin_nanf("");
    return 0;
}
int rknn_outputs_release(void) { return 0; }
int rknn_destroy(void) { return 0; }
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder, host = tmp_path_factory.mktemp("runtime"), find_target("host")
    model = parse("g (float[1, 256] x) => (float[1, 256] y) { y = MatMul(x, D) }", D=(256, 256))
    model.graph.initializers["D"].const_value = ir.tensor(np.eye(256, dtype=np.float32))
    parts, toolchain = split(model), Toolchain(host, folder)
    toolchain.link_shared("librknnrt.so", [toolchain.compile("runtime.c", RUNTIME)])
    compiled = compile_graph(parts.model, host, "net")
    (region,) = parts.regions
    source = regions_source("net", [region], [known_answer(region, fp32_runner(region), [(-3, 5)])], ["Do this."])
    npu = NpuPart(parts.model, {"regions.c": source}, {model_file(0): b"0"}, {"regions": []})
    return folder, write_artifact(folder / "net", compiled, host, "net", npu=npu), feeds(model)


def run(built, monkeypatch, version, fault=""):
    folder, manifest, inputs = built
    monkeypatch.setenv("LD_LIBRARY_PATH", str(folder) if version else "")
    monkeypatch.setenv("VERSION", version or "")
    monkeypatch.setenv("FAULT", fault)
    with open_device(folder / "net", manifest, None) as device:
        return RunnerProgram(manifest, device).run_sample(inputs)


def test_the_runtime_s_warnings_stay_out_of_the_results_and_its_version_is_reported(built, monkeypatch):
    assert run(built, monkeypatch, "2.3.2 (429f97ae6b)")["y"].shape == (1, 256)
    done = subprocess.run([built[0] / "net/bin/net-run", "run", "-", "-"], input=b"DKCALLS1", capture_output=True)
    assert done.stdout == b"DKRESLT1"
    assert b"NPU: librknnrt 2.3.2 (429f97ae6b), driver 0.9.8" in done.stderr


@pytest.mark.parametrize(
    ("version", "said"),
    [
        (None, "librknnrt.so: cannot open shared object file"),
        ("1.4.0", r"(?s)Invalid RKNN model version 6.*rknn_init returned -6.*needs librknnrt 2\.0\.0"),
        ("1.6.0", r"librknnrt is 1\.6\.0, and this model needs 2\.0\.0"),
    ],
)
def test_a_failure_keeps_the_runtime_s_and_the_loader_s_words(version, said, built, monkeypatch):
    with pytest.raises(DeploykitError, match=said):
        run(built, monkeypatch, version)


@pytest.mark.parametrize("fault", ["some channels are mixed up", "nan in one place"])
def test_open_fails_with_the_way_out_on_an_npu_that_computes_wrongly(fault, built, monkeypatch):
    with pytest.raises(DeploykitError, match=r"region 0 failed its known-answer check\. Do this\."):
        run(built, monkeypatch, "2.3.2", fault)


def test_android_with_an_npu_is_refused(project, tmp_path):
    (tmp_path / "phone.toml").write_text('base = "android-arm64"\nnpu = "rk3588"\n')
    with pytest.raises(DeploykitError, match="on Linux only"):
        deploykit.compile(project / "sequence.onnx", tmp_path / "out", target=tmp_path / "phone.toml")


@pytest.mark.parametrize(("operator", "named"), [("exLSTM", True), ("Conv", False)])
def test_plain_operators_are_suggested_for_native_recurrent_layers(operator, named):
    advice = board_advice({"regions": [{"precision": "fp16", "layers": [{"operator": operator}]}]})
    assert ("--npu-plain-ops" in (advice or "")) == named
