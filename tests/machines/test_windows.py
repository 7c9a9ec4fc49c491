import os
import re
import shutil

import pytest

import deploykit
from deploykit import DeploykitError
from deploykit.machines import find_target
from deploykit.machines.zig import run_zig
from tests.artifact.subjects import needs, tool
from tests.compiler.running import runnable

GCC = "x86_64-w64-mingw32-gcc"


@pytest.fixture(scope="module")
def library(tagger_for):
    runnable("windows-x86-64")
    return tagger_for("windows-x86-64", int8=True)


def wine(program, *arguments):
    target = find_target("windows-x86-64")
    emulator = target.system.emulator(target)
    return tool(*emulator.running([program, *arguments]), env=os.environ | emulator.environment)


def test_it_verifies_and_is_timed_under_wine(library):
    verification = deploykit.verify(library)
    assert verification.accuracy.snr > 25 and "under wine" in str(verification.place)
    speed = deploykit.bench(library, seconds=0.01, profile=True).speed
    assert not speed.host_build and speed.profile.kernels
    assert "passed" in wine(library / "bin/tagger-run.exe", "--self-test")


@pytest.mark.parametrize("linked", ["tagger_static.lib", "tagger.lib"])
def test_mingw_links_the_example(library, tmp_path, linked):
    inputs = [library / "example/main.c", library / "lib" / linked, f"-I{library}/include"]
    tool(GCC, "-Wall", "-Werror", "-Wl,--fatal-warnings", *inputs, "-o", tmp_path / "a.exe")
    if linked == "tagger.lib":
        shutil.copy(library / "lib/tagger.dll", tmp_path)
    assert "out_y" in wine(tmp_path / "a.exe")


def test_cmake_finds_both_libraries(library, tmp_path):
    needs("make", GCC)
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.16)
        project(app C)
        find_package(tagger REQUIRED)
        foreach(kind tagger shared)
            add_executable(${{kind}} "{library}/example/main.c")
            target_link_libraries(${{kind}} tagger::${{kind}})
        endforeach()""")
    options = ["-DCMAKE_SYSTEM_NAME=Windows", f"-DCMAKE_C_COMPILER={GCC}", f"-DCMAKE_PREFIX_PATH={library}"]
    tool("cmake", "-S", tmp_path, "-B", tmp_path / "build", *options)
    tool("cmake", "--build", tmp_path / "build")
    assert b"tagger.dll" in (tmp_path / "build/shared.exe").read_bytes()
    assert b"tagger.dll" not in (tmp_path / "build/tagger.exe").read_bytes()


def test_the_static_library_suits_a_linker_like_msvcs(library, tmp_path):
    """`lld-link` takes no library of MinGW's here, and refuses directives that MSVC's linker does not know."""
    exports = "LIBRARY vcruntime140.dll\nEXPORTS\nmemcpy\nmemset\nmemmove\n"
    (tmp_path / "runtime.def").write_text(exports)
    run_zig(["dlltool", "-m", "i386:x86-64", "-d", "runtime.def", "-l", "runtime.lib"], tmp_path, {})
    options = ["-dll", "-machine:x64", "-noentry", "-nodefaultlib", "-wx", "-export:tagger_step", "-out:app.dll"]
    run_zig(["lld-link", *options, library / "lib/tagger_static.lib", "runtime.lib"], tmp_path, {})
    assert (tmp_path / "app.dll").stat().st_size > deploykit.bench(library, seconds=0.01).memory.weights


def test_each_kernel_has_unwind_data(tagger_file, tmp_path):
    deploykit.compile(tagger_file, tmp_path / "out", target="windows-x86-64", dump=tmp_path)
    kernels = re.split(r"\t\.globl\t", (tmp_path / "compile-4-kernels.s").read_text())[1:]
    with_frames = [kernel for kernel in kernels if re.search(r"pushq|subq\t\$\d+, %rsp", kernel)]
    assert with_frames and all(".seh_endprologue" in kernel for kernel in with_frames)


def test_no_unwind_data_is_a_comdat_which_microsofts_linker_would_reject(library):
    needs("llvm-readobj-19")
    sections = tool("llvm-readobj-19", "--sections", library / "lib/tagger_static.lib").split("Section {")
    unwind = [section for section in sections if re.search(r"Name: \.[xp]data", section)]
    assert unwind and not any("IMAGE_SCN_LNK_COMDAT" in section for section in unwind)


def test_the_dll_keeps_the_unwind_data_of_its_c_functions(library):
    needs("llvm-readobj-19")
    listed = tool("llvm-readobj-19", "--unwind", "--coff-exports", library / "lib/tagger.dll")
    step = int(re.search(r"Name: tagger_step\s+RVA: (\w+)", listed)[1], 16)
    assert step in {int(start, 16) % (1 << 28) for start in re.findall(r"StartAddress: .*\((\w+)\)", listed)}


def test_the_dll_exports_the_header_and_imports_only_the_c_runtime(library):
    listed = tool("x86_64-w64-mingw32-objdump", "-p", library / "lib/tagger.dll")
    assert set(re.findall(r"DLL Name: (\S+)", listed)) <= {"ucrtbase.dll"}
    exported = re.findall(r"^\t\[ *\d+\] (\w+)$", listed, re.MULTILINE)
    assert {"tagger_step", "tagger_check_cpu"} <= set(exported)
    assert all(f"{name}(" in (library / "include/tagger.h").read_text() for name in exported)


def test_threads_are_refused(tagger_file, tmp_path):
    with pytest.raises(DeploykitError, match="have one thread"):
        deploykit.compile(tagger_file, tmp_path / "out", target="windows-x86-64", threads=2)
