"""The calls that an NPU build adds, around a device that only notes what happens to it."""

import ctypes
import gc
from types import SimpleNamespace

import numpy as np
import pytest

import deploykit
from deploykit import DeploykitError
from deploykit.artifact.writer import write_artifact
from deploykit.compiler import compile_graph
from deploykit.graph.files import load_model
from deploykit.machines import find_target
from tests.artifact.subjects import LIMIT, assert_close, expected, run_samples, tagger_inputs

DEVICE = """
#include <stdio.h>
#include <stdlib.h>
int tagger_npu_open(void **device, char *report, size_t size) {
    if (!getenv("DEVICE_LOG")) return snprintf(report, size, "the loader's own words"), 1;
    return (*device = fopen(getenv("DEVICE_LOG"), "a")) && fputs("open ", *device) >= 0 ? 0 : 2;
}
void tagger_npu_close(void *device) { fputs("close ", device), fclose(device); }
int tagger_npu_run(void *device, int region, void *const *tensors) { return 1; }
"""


@pytest.fixture(scope="module")
def artifact(tagger_file, tmp_path_factory):
    host, folder = find_target("host"), tmp_path_factory.mktemp("device")
    compiled = compile_graph(load_model(tagger_file), host, "tagger")
    device = SimpleNamespace(sources={"npu.c": DEVICE}, files={}, report={"regions": []})
    write_artifact(folder, compiled, host, "tagger", npu=device)
    return folder


def test_the_device_opens_once_though_the_workspace_grows(artifact, tagger_file, tmp_path, monkeypatch):
    monkeypatch.setenv("DEVICE_LOG", str(tmp_path / "log"))
    calls = [tagger_inputs(1), tagger_inputs(LIMIT)]
    stream = deploykit.load(artifact).stream()
    assert_close([stream.step(inputs) for inputs in calls], expected(tagger_file, calls))
    del stream
    gc.collect()
    assert_close(run_samples(artifact, [calls])[0], expected(tagger_file, calls))
    assert (tmp_path / "log").read_text() == "open close open close "


def test_a_missing_device_is_a_status(artifact, tmp_path, monkeypatch):
    with pytest.raises(DeploykitError, match=r"librknnrt\.so, is not installed.*: the loader's own words"):
        deploykit.load(artifact).run(tagger_inputs(1))
    monkeypatch.setenv("DEVICE_LOG", str(tmp_path))
    with pytest.raises(DeploykitError, match="the NPU failed"):
        deploykit.load(artifact).run(tagger_inputs(1))


@pytest.mark.parametrize("dirt", [0, 0xFF])
def test_a_workspace_that_was_not_opened_is_a_status(artifact, dirt):
    library, memory = ctypes.CDLL(artifact / "lib/libtagger.so"), np.full(1 << 20, dirt, np.uint8).ctypes
    status = library.tagger_step(memory, memory, ctypes.c_size_t(1 << 20), ctypes.c_int64(1), *[memory] * 4)
    library.tagger_status_text.restype = ctypes.c_char_p
    assert b"not opened" in library.tagger_status_text(status)
    library.tagger_close(memory)
