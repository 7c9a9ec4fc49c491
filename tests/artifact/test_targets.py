import json
import re

import pytest

import deploykit
from deploykit import DeploykitError
from deploykit.artifact.protocol import CallFailed
from deploykit.cli import invoke
from deploykit.machines import builtin_names, emulator_command, find_target
from tests.artifact.subjects import assert_close, expected, run_samples, tagger_inputs
from tests.compiler.running import SLOW_ANDROID

CPU_TARGETS = [
    target.name
    for target in map(find_target, builtin_names())
    if target.name != "host" and not target.npu and target.system.name == "Linux"
]


@pytest.mark.parametrize("name", [*CPU_TARGETS, SLOW_ANDROID])
def test_each_target_runs_on_its_own_core(tagger_for, tagger_file, name):
    samples = [[tagger_inputs(5), tagger_inputs(1)], [tagger_inputs(2)]]
    results = run_samples(tagger_for(name), samples, launch=emulator_command(find_target(name)))
    for got, calls in zip(results, samples, strict=True):
        assert_close(got, expected(tagger_file, calls))


@pytest.mark.parametrize(("name", "core"), [("rk3588", "cortex-a53"), ("armv7", "cortex-a9"), ("x86-64-v3", "Nehalem")])
def test_an_older_core_gets_a_status(tagger_for, name, core):
    older = emulator_command(find_target(name).model_copy(update={"emulator": core}))
    with pytest.raises(CallFailed, match="this CPU lacks instructions"):
        run_samples(tagger_for(name), [[tagger_inputs(2)]], launch=older)


@pytest.mark.parametrize("isa", ["avx512-vnni", "avx-vnni", "avx512"])
def test_avx2_alone_is_not_taken_for_more(tagger_file, tmp_path, isa):
    (tmp_path / "server.toml").write_text(f'base = "x86-64-v3"\nisa = "{isa}"')
    artifact = deploykit.compile(tagger_file, tmp_path / "out", target=tmp_path / "server.toml").artifact
    with pytest.raises(CallFailed, match="this CPU lacks instructions"):
        run_samples(artifact, [[tagger_inputs(2)]], launch=emulator_command(find_target("x86-64-v3")))


def test_letter_case_is_ignored():
    assert find_target("RK3588") == find_target("rk3588")


@pytest.mark.parametrize(
    "text",
    [
        'triple = "aarch64-linux-gnu"\nisa = "neon-dot"\ncpu = "cortex-a76"\nemulator = "cortex-a76"\ncores = [6, 7]',
        '\ufeffbase = "RK3588"\r\ncores = [6, 7]\r\n',
    ],
)
def test_a_users_own_file(tmp_path, text):
    (tmp_path / "my board.toml").write_bytes(text.encode())
    found = find_target(tmp_path / "my board.toml")
    assert (found.name, found.architecture.name, found.isa, found.cpu) == (
        "my board",
        "aarch64",
        "neon-dot",
        "cortex-a76",
    )
    assert (found.emulator, found.cores) == ("cortex-a76", (6, 7))


def test_another_isa_does_not_inherit_the_bases_core(tmp_path):
    (tmp_path / "phone.toml").write_text('base = "android-arm64"\nisa = "neon-dot"')
    found = find_target(tmp_path / "phone.toml")
    assert (found.system.name, found.cpu, found.emulator) == ("Android", "cortex-a76", "max")
    assert found.faster_isas == ()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('base = "rk3588"\ncoers = [1]', "unknown key 'coers'. Did you mean 'cores'?"),
        ('base = "rk3599"', "unknown base 'rk3599'. Did you mean"),
        ('base = "rk3588"\nisa = "avx2"', "aarch64-linux-gnu has no isa 'avx2'. Choose from: neon, neon-dot"),
        ('base = "x86-64-v3"\ncpu = "znver4"', "isa 'avx2' goes with cpu 'x86-64-v3'"),
        ('triple = "mips-linux-gnu"\nisa = "neon"', "unknown triple 'mips-linux-gnu'"),
        ('base = "rk3588"\ncores = "4-7"', "`cores`"),
        ('base = "rk3588"\nfaster_isas = ["neon"]', "'neon' cannot go with isa 'neon-dot'. Leave the key out"),
        ('base = "aarch64"\nfaster_isas = ["avx2"]', "These may be named, once each: neon-dot"),
        ('isa = "neon"', "it has no `base`. Name the nearest"),
        ("base = rk3588", "(at line 1, column 8), in 'base = rk3588'"),
        ('base = "rk3588', "Unterminated string (at end of document). Write"),
        ('base = "cortex-m4"\ncpu = "cortex-m0plus"', "take 'cortex-m0plus' as the `base`"),
        ('base = "armv7"\ncpu = "cortex-a8"', "lacks the instructions of isa 'armv7-neon'. No target suits"),
        ('base = "cortex-m55"\ncpu = "cortex-m4"', "take 'cortex-m4' as the `base`"),
        ('base = "cortex-m7"\ncpu = "cortex-a53"', "cpu 'cortex-a53' lacks"),
        ('base = "armv7"\ncpu = "arm1176jzf-s"', "cpu 'arm1176jzf-s' lacks"),
        ('base = "rk3588"\ncpu = "cortex-a72"', "take 'aarch64' as the `base`"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, text, message):
    (tmp_path / "board.toml").write_text(text)
    with pytest.raises(DeploykitError, match=f"board.toml: .*{re.escape(message)}"):
        find_target(tmp_path / "board.toml")


def test_a_mistyped_cpu_is_refused(tagger_file, tmp_path):
    (tmp_path / "board.toml").write_text('base = "rk3588"\ncpu = "cortex-a67"')
    with pytest.raises(DeploykitError, match="target board: LLVM knows no cpu 'cortex-a67'"):
        deploykit.compile(tagger_file, tmp_path / "out", target=tmp_path / "board.toml")


def test_an_unknown_target_suggests_one():
    with pytest.raises(DeploykitError, match=r"unknown target 'rk3858'\. Did you mean 'rk3588'"):
        find_target("rk3858")


def test_targets_and_doctor_say_what_is_missing(monkeypatch, capsys):
    assert {target.name: target.verified_on for target in deploykit.targets()}["armv7"] == "emulator"
    monkeypatch.setenv("PATH", "")
    listed = {target.name: target for target in deploykit.targets()}
    assert (listed["host"].verified_on, listed["armv7"].verified_on) == ("host", None)

    assert invoke(["doctor", "--json"]) == 0
    findings = {finding["tool"]: finding for finding in json.loads(capsys.readouterr().out)}
    assert "apt-get install qemu-user" in findings["qemu for armv7"]["fix"]
    assert findings["TVM"]["found"].startswith("0.27")
