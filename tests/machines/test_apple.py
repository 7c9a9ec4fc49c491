import plistlib
import shutil
import struct

import pytest

import deploykit
from deploykit.machines import find_target
from tests.artifact.subjects import run_samples, tagger_inputs, tool
from tests.compiler.running import runnable

MACH_O, BUILD_VERSION = b"\xcf\xfa\xed\xfe\x0c\0\0\x01", b"\x32\0\0\0\x18\0\0\0"


@pytest.fixture
def library(tagger_for):
    return lambda target: runnable(target) and tagger_for(target, int8=True)


@pytest.mark.parametrize(
    ("target", "system"), [("macos-arm64", "macOS"), pytest.param("ios-arm64", "iOS", marks=pytest.mark.slow)]
)
def test_verify_runs_the_mach_o_code_and_says_so(library, target, system):
    verification = deploykit.verify(library(target))
    assert verification.accuracy.snr > 25 and verification.place.kind == "emulator"
    assert f"runs the Mach-O code without {system}" in verification.place.description
    assert (library(target) / "bin/tagger-run").read_bytes().startswith(MACH_O)


def test_an_iphone_without_the_dot_product_gets_the_same_results(library):
    def on(core):
        target = find_target("ios-arm64").model_copy(update={"emulator": core})
        return run_samples(library("ios-arm64"), [[tagger_inputs(7)]], target.system.emulator(target).running([]))

    ((old,),), ((new,),) = on("cortex-a53"), on("cortex-a76")
    assert abs(old["y"]).max() > 0.1 and (old["y"] == new["y"]).all()


@pytest.mark.parametrize(("target", "platform", "number"), [("macos-arm64", "macos", 1), ("ios-arm64", "ios", 2)])
def test_the_swift_package_holds_a_library_for_its_platform(library, target, platform, number):
    framework = library(target) / "swift/tagger.xcframework"
    assert f'path: "{framework.name}"' in (framework.parent / "Package.swift").read_text()
    (variant,) = plistlib.loads((framework / "Info.plist").read_bytes())["AvailableLibraries"]
    folder = framework / variant["LibraryIdentifier"]
    assert variant["SupportedPlatform"] == platform
    assert {path.name for path in (folder / variant["HeadersPath"]).glob("*/*")} == {"tagger.h", "module.modulemap"}
    members = (folder / variant["LibraryPath"]).read_bytes().split(MACH_O)[1:]
    assert {struct.unpack_from("<I", member.partition(BUILD_VERSION)[2])[0] for member in members} == {number}


@pytest.mark.slow
def test_a_universal_library_has_a_slice_that_runs_on_each_kind_of_mac(library, tmp_path):
    folder, intel = library("macos-universal"), runnable("macos-x86-64")
    (variant,) = plistlib.loads((folder / "swift/tagger.xcframework/Info.plist").read_bytes())["AvailableLibraries"]
    assert variant["SupportedArchitectures"] == ["arm64", "x86_64"]
    framework = f"swift/tagger.xcframework/{variant['LibraryIdentifier']}/libtagger.a"
    for file in ("lib/libtagger.a", "lib/libtagger.dylib", framework):
        assert tool("llvm-lipo-19", "-archs", folder / file).split() == ["arm64", "x86_64"]
    assert deploykit.verify(folder).accuracy.snr > 25
    (tmp_path / "bin").mkdir()
    shutil.copytree(folder / "self-test", tmp_path / "self-test")
    tool("llvm-lipo-19", "-thin", "x86_64", folder / "bin/tagger-run", "-output", tmp_path / "bin/run")
    assert "passed" in tool(*intel.system.emulator(intel).running([tmp_path / "bin/run", "--self-test"]))


def test_the_dylib_exports_the_header_and_is_signed(library):
    dylib = library("macos-arm64") / "lib/libtagger.dylib"
    exported = tool("llvm-nm-19", "--extern-only", "--defined-only", "--format=just-symbols", dylib).split()
    assert {"_tagger_step", "_tagger_check_cpu"} <= set(exported) and "_tagger_weights" not in exported
    headers = tool("llvm-objdump-19", "--macho", "--private-headers", dylib)
    assert "LC_CODE_SIGNATURE" in headers and "@rpath/libtagger.dylib" in headers
