"""The header and libraries, as the system's own compiler and linker see them."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import deploykit
from deploykit.artifact.manifest import read_manifest
from tests.artifact import subjects
from tests.artifact.subjects import assert_close, expected, tool
from tests.compiler.running import SLOW_ANDROID

STRICT = ["-Wall", "-Wextra", "-pedantic", "-Werror"]
LANGUAGES = {"c99": ["gcc", "-std=c99"], "c++": ["g++", "-std=c++11", "-x", "c++"]}
HOSTILE = ["*/ #error /*", "int", "Int", "<script>\n\\", "??/", "名字", "名前", "NULL", '"%s\u202e']


@pytest.mark.parametrize("language", LANGUAGES)
@pytest.mark.parametrize("suffix", ["a", "so"])
def test_a_program_links_two_models(tagger, head, tagger_file, tmp_path, language, suffix):
    flags = [
        f"{flag}{artifact}/{part}"
        for artifact in (tagger, head)
        for flag, part in [("-I", "include"), ("-Wl,-rpath,", "lib")]
    ]
    libraries = ["-x", "none", tagger / f"lib/libtagger.{suffix}", head / f"lib/libhead.{suffix}", "-lm"]
    source, program = Path(__file__).with_name("caller.c"), tmp_path / "caller"
    tool(*LANGUAGES[language], *STRICT, "-Wl,--fatal-warnings", *flags, source, *libraries, "-o", program)

    inputs = {"tokens": np.int64([[3], [7]]), "x": np.float32(range(10)).reshape(2, 1, 5), "lens": np.int32([2])}
    got = [{"y": y} for y in np.float32(tool(program).split()).reshape(2, 2, 1, 1, 19)]
    assert_close(got, expected(tagger_file, [inputs, inputs]))


def run_example(artifact, tmp_path):
    """Build it with the command in its own first comment."""
    command = re.search(r"cc example/.*(?= -o )", (artifact / "example/main.c").read_text())[0].split()
    tool(*command, "-std=c99", *STRICT, "-o", tmp_path / "main", cwd=artifact)
    return dict(line.split(" = ") for line in tool(tmp_path / "main").splitlines())


@pytest.mark.parametrize("which", ["head", "threaded"])
def test_the_artifacts_own_example_runs(request, tmp_path, which):
    printed = run_example(request.getfixturevalue(which), tmp_path)
    assert printed == ({"out_total[0]": "0"} if which == "head" else {"out_y[0]": "0"})


def test_hostile_names_stay_text(tmp_path):
    def described(name):
        return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["t", "*/ size"])

    *inputs, output = HOSTILE
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("Sum", inputs, [output], name="*/ \n #error")],
        "hostile",
        [described(name) for name in inputs],
        [described(output)],
    )
    folder = tmp_path / "模型 files"
    folder.mkdir()
    model = onnx.helper.make_model(graph, ir_version=9, opset_imports=[onnx.helper.make_opsetid("", 17)])
    result = deploykit.compile(subjects.save(model, folder / "1 模型's.onnx"), folder / "库 (out)")

    assert result.name == "model_1_s"
    header = result.artifact / "include/model_1_s.h"
    for compiler in LANGUAGES.values():
        tool(*compiler, *STRICT, "-fsyntax-only", header)
    assert "'名字': float32 [t, *\\/ size]" in header.read_text()
    assert run_example(result.artifact, tmp_path) == {"out_s[0]": "0"}
    got = deploykit.load(result.artifact).run({name: np.full((2, 3), 2.0**i) for i, name in enumerate(inputs)})
    np.testing.assert_array_equal(got[output], np.full((2, 3), 255))


def symbols(*arguments):
    """Each symbol's name, without its version, and its kind."""
    lines = [line.split() for line in tool("nm", "--portability", *arguments).splitlines()]
    return {line[0].split("@")[0]: line[1] for line in lines if len(line) > 1 and not line[0].endswith(":")}


@pytest.mark.parametrize("target", ["host", "rk3588", "armv7", SLOW_ANDROID])
def test_the_library_is_self_contained(tagger_for, target):
    artifact = tagger_for(target)
    static, shared = artifact / "lib/libtagger.a", artifact / "lib/libtagger.so"
    for exported in (symbols("-g", "--defined-only", static), symbols("-D", "--defined-only", shared)):
        assert "tagger_step" in exported
        assert [name for name in exported if not name.startswith("tagger_")] == []
    assert set(symbols("-D", "--undefined-only", shared)) <= {"memcpy", "memmove", "memset", "getauxval"}
    needed = re.findall(r"NEEDED.*\[(lib\w+)", tool("readelf", "-d", shared))
    assert set(needed) <= {"libc", "libm"}
    sections = re.findall(r"\] (\S+) +\w+ +\w+ \w+ (\w+) \w+ +(\w*) ", tool("readelf", "-SW", static))
    assert any("X" in flags for _, _, flags in sections)
    assert [name for name, size, flags in sections if "W" in flags and int(size, 16)] == []
    assert "RWE" not in tool("readelf", "-lW", shared)


def test_a_layer_is_little_more_than_its_weights(threaded):
    memory = read_manifest(threaded).memory
    assert 1000 < memory.code < 48 * 1024
    assert 0 < (threaded / "lib/liblayer.so").stat().st_size - memory.weights - memory.code < 8 * 1024
