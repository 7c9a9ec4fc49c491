"""What `compile` and the header say of a workspace that grows with a size that has no limit."""

import ctypes
import re
import subprocess

import onnx

from deploykit.artifact.manifest import read_manifest
from deploykit.support import units
from tests import graphs
from tests.artifact.subjects import needs

ATTENTION = "g (float[T, 4] x) => (float[T, 4] y) { k = Transpose(x)  s = MatMul(x, k)  y = MatMul(s, x) }"
PROGRAM = """#include "net.h"
#if NET_WORKSPACE_SIZE < 64
#error
#endif
int main(void) { return net_workspace_size(5) > NET_WORKSPACE_SIZE; }"""


def warnings_of(artifact):
    needs("gcc")
    command = ["gcc", "-Wall", "-Wextra", "-pedantic", "-fsyntax-only", f"-I{artifact}/include", "-xc", "-"]
    return subprocess.run(command, input=PROGRAM, capture_output=True, text=True, check=True).stderr


def test_compile_shows_a_real_workspace_and_a_limit_that_works(cli, tmp_path):
    onnx.save(graphs.parse(ATTENTION), source := tmp_path / "net.onnx")
    said = cli("compile", source, "-o", artifact := tmp_path / "open")
    shown, length = re.search(r"workspace +(.+) for T = (\d+)", said).groups()
    asked = ctypes.CDLL(str(artifact / read_manifest(artifact).library)).net_workspace_size(ctypes.c_int64(int(length)))
    assert shown == units.size(asked)
    assert "set [limit]" in warnings_of(artifact)

    cli("export", source, "-o", tmp_path / "limited.onnx", *said.rpartition("such as:")[2].split())
    said = cli("compile", tmp_path / "limited.onnx", "--name", "net", "-o", artifact := tmp_path / "limited")
    assert f"{shown} at the limits: T = {length}" in said and "grows" not in said
    assert not warnings_of(artifact)


def test_a_workspace_that_does_not_grow_needs_no_limit(plain):
    assert "[limit]" not in (plain / "include/sequence.h").read_text()
