"""The files by which build systems know a firmware's artifact. Of those systems, only CMake runs in the tests."""

import json
import re

import pytest

from tests.artifact.subjects import needs, tool

PROJECT = """cmake_minimum_required(VERSION 3.16)
project(app C)
add_subdirectory("{artifact}" model)
add_executable(app main.c)
target_link_libraries(app PRIVATE tagger::tagger)
"""
SELF_TEST = """#include "tagger.h"
static unsigned char memory[TAGGER_SELF_TEST_SIZE];
int main(void) {
    int passed;
    return tagger_self_test(memory, sizeof memory, &passed) || !passed;
}"""


@pytest.mark.parametrize("target", ["c", "cortex-m4"])
def test_cmake_adds_the_folder_to_a_project(tagger_for, tmp_path, target):
    needs("make", "gcc" if target == "c" else "arm-none-eabi-gcc")
    folder = tagger_for(target, int8=True)
    (tmp_path / "main.c").write_text(SELF_TEST)
    (tmp_path / "CMakeLists.txt").write_text(PROJECT.format(artifact=folder.as_posix()))
    cross = ["--toolchain", folder / "example/toolchain.cmake", "-DCMAKE_EXE_LINKER_FLAGS=--specs=nosys.specs"]
    tool("cmake", "-S", tmp_path, "-B", tmp_path / "build", *(cross if target != "c" else []))
    tool("cmake", "--build", tmp_path / "build")
    if target == "c":
        tool(tmp_path / "build/app")


@pytest.mark.parametrize("target", ["c", "cortex-m4"])
def test_each_build_systems_file_names_what_the_artifact_holds(tagger_for, target):
    folder = tagger_for(target, int8=True)
    library = set(folder.glob("src/*.c")) if target == "c" else {folder / "lib/libtagger.a"}
    for file in ("CMakeLists.txt", "zephyr/CMakeLists.txt"):
        assert {
            folder / path for path in re.findall(r"(?:src|lib)/\w+\.[ca]\b", (folder / file).read_text())
        } == library
    assert json.loads((folder / "library.json").read_text())["name"] == "tagger"
    arduino = dict(line.split("=", 1) for line in (folder / "library.properties").read_text().splitlines())
    assert arduino.keys() >= {"name", "version", "author", "maintainer", "sentence", "paragraph", "url"}
    assert (folder / "src" / arduino["includes"]).read_bytes() == (folder / "include/tagger.h").read_bytes()
    assert ("precompiled" in arduino) == (folder / "src/cortex-m4/libtagger.a").exists() == (target != "c")
