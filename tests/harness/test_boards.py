"""This machine plays the board, behind a real sshd on loopback."""

import getpass
import os
import shlex
import shutil
import socket
import subprocess
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

import deploykit
from deploykit.artifact.manifest import read_manifest, write_manifest
from deploykit.errors import DeploykitError
from deploykit.harness import ssh
from deploykit.machines import find_target, host_isas
from deploykit.machines.systems.linux.board import READ_CLOCKS

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
pytestmark = pytest.mark.skipif(not (SSHD and shutil.which("ssh")), reason="needs openssh-server and openssh-client")


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def listening(port):
    with closing(socket.socket()) as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def board(tmp_path, monkeypatch):
    """It has a few shell tools, no Python, no compiler, and a login script that talks."""
    port, tools, client, scratch = free_port(), tmp_path / "tools", tmp_path / "client", tmp_path / "scratch space"
    for folder in (tools, client, scratch):
        folder.mkdir()
    for tool in ("sh", "cat", "chmod", "mktemp", "rm"):
        (tools / tool).symlink_to(shutil.which(tool))
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / key], check=True)
    script(tmp_path / "login", f'printf Welcome; export PATH={tools} TMPDIR="{scratch}"; eval "$SSH_ORIGINAL_COMMAND"')
    (tmp_path / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {tmp_path}/host\nAuthorizedKeysFile {tmp_path}/user.pub\n"
        f"PidFile none\nStrictModes no\nPasswordAuthentication no\nForceCommand {tmp_path}/login\n"
    )
    (tmp_path / "known_hosts").write_text(f"[127.0.0.1]:{port} {(tmp_path / 'host.pub').read_text()}")
    (tmp_path / "ssh_config").write_text(
        f"Host board\nHostName 127.0.0.1\nPort {port}\nIdentityFile {tmp_path}/user\nIdentitiesOnly yes\n"
        f"IdentityAgent none\nUserKnownHostsFile {tmp_path}/known_hosts\nBatchMode yes\n"
    )
    script(client / "ssh", f'exec {shutil.which("ssh")} -F {tmp_path}/ssh_config "$@"')
    monkeypatch.setenv("PATH", f"{client}:{os.environ['PATH']}")
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)  # sshd asks for it when it is root
    with subprocess.Popen([SSHD, "-D", "-f", tmp_path / "sshd_config", "-E", tmp_path / "log"]) as server:
        try:
            wait_for(lambda: listening(port))
            yield SimpleNamespace(address=f"ssh://{getpass.getuser()}@board", tools=tools, log=tmp_path / "log")
            wait_for(lambda: not any(scratch.iterdir()))  # whatever happened, the board is left clean
        finally:
            server.terminate()


def pretend(board, userland, cpuinfo):
    """The kernel stays this machine's, so only the board's own programs tell its architecture."""
    header = board.tools / "header"
    header.write_bytes(b"\x7fELF".ljust(18, b"\0") + {"aarch64": b"\xb7\0", "armv7l": b"\x28\0"}[userland])
    (board.tools / "cat").unlink()
    cases = f"/proc/cpuinfo) echo {shlex.quote(cpuinfo)}; exit;; */sh) set {header};;"
    script(board.tools / "cat", f'case "$1" in {cases} esac; exec {shutil.which("cat")} "$@"')


def test_results_are_those_of_a_local_run_with_one_login(board, plain, project, tmp_path):
    ran = deploykit.run(plain, project / "evaluation", tmp_path / "remote", device=board.address)
    deploykit.run(plain, project / "evaluation", tmp_path / "local")
    remote, local = ({p.name: p.read_bytes() for p in (tmp_path / side).iterdir()} for side in ("remote", "local"))
    assert remote == local and len(remote) == 4
    assert ran.place.kind == "board"
    assert board.log.read_text().count("Accepted publickey") == 1


@pytest.mark.slow
def test_a_build_is_verified_and_timed_on_the_board(board, project, tmp_path):
    result = deploykit.build(project / "deploy.toml", tmp_path / "out", fp32=True, device=board.address, seconds=0.01)
    (built,) = result.targets
    assert result.passed
    assert built.verification.place.kind == built.benchmark.speed.place.kind == "board"
    assert built.benchmark.speed.onnxruntime is None


@pytest.mark.skipif("avx2" not in host_isas(), reason="the board here is this machine, and qemu has to run its code")
def test_a_board_s_time_has_the_estimate_beside_it(board, project, tmp_path, cli):
    artifact = deploykit.compile(project / "sequence.onnx", tmp_path / "a", target="x86-64-v3").artifact
    said = cli("bench", artifact, "--device", board.address, "--seconds", 0.01)
    assert "Speed on the board" in said and "not a measurement" in said and "The measured median is" in said


def test_a_failure_on_a_board_names_the_npu_s_plain_operators(board, plain, tmp_path):
    artifact = shutil.copytree(plain, tmp_path / "artifact")
    report = {"regions": [{"precision": "fp16", "layers": [{"operator": "exLSTM"}]}]}
    write_manifest(artifact, read_manifest(artifact).model_copy(update={"npu": report}))

    def advises(**options):
        return any("--npu-plain-ops" in note for note in deploykit.verify(artifact, **options).notes)

    assert advises(device=board.address, min_snr=190)
    assert not advises(device=board.address) and not advises(min_snr=190)


@pytest.mark.parametrize(
    ("architecture", "cause"),
    [
        ("armv7l", "runs an armv7l system, but rk3588 code is aarch64. These targets suit it: armv7.$"),
        ("aarch64", "lacks asimdhp, asimddp"),
    ],
)
def test_the_wrong_board_is_refused_before_any_work(architecture, cause, board, project, tmp_path):
    pretend(board, architecture, "Features : fp asimd")
    with pytest.raises(DeploykitError, match=cause):
        deploykit.build(project / "deploy.toml", tmp_path / "out", target="rk3588", device=board.address)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("features", ["fp asimd evtstrm crc32", "half thumb neon vfpv4 idiva idivt"])
def test_a_32_bit_system_on_a_64_bit_kernel_takes_armv7(features, board):
    pretend(board, "armv7l", f"Features : {features}\nModel : Raspberry Pi 4")
    with ssh.connect(board.address, find_target("armv7")) as device:
        assert "Raspberry Pi 4" in str(device.place)


def test_the_npu_s_runtime_is_reported(board, tmp_path):
    pretend(board, "aarch64", "Features : asimd asimdhp asimddp")
    script(tmp_path / "program", "echo 'NPU: librknnrt 2.3.2, driver 0.9.8' >&2")
    with ssh.connect(board.address, find_target("rk3588-npu")) as device:
        device.install(tmp_path / "program")
        assert "librknnrt 2.3.2, driver 0.9.8" in str(device.place)


def test_the_big_cores_are_pinned_and_their_clocks_recorded(board, tmp_path, monkeypatch):
    pretend(board, "aarch64", "".join(f"processor : {i}\nFeatures : asimd asimdhp asimddp\n" for i in range(8)))
    for core in range(8):
        (folder := tmp_path / f"cpus/cpu{core}/cpufreq").mkdir(parents=True)
        clocks = {"scaling_cur_freq": 2256000 if core > 3 else 408000, "cpuinfo_max_freq": 2400000}
        for name, value in (clocks | {"scaling_governor": "ondemand"}).items():
            (folder / name).write_text(f"{value}\n")
    monkeypatch.setattr(
        "deploykit.machines.systems.linux.board.READ_CLOCKS",
        READ_CLOCKS.replace("/sys/devices/system/cpu", f"{tmp_path}/cpus"),
    )
    script(tmp_path / "program", 'echo "$@"')
    with ssh.connect(board.address, find_target("rk3588")) as device, (tmp_path / "program").open("rb") as stdin:
        device.install(tmp_path / "program")
        with device.launch(["bench"], stdin) as output:
            assert output.read() == b"--cores 4,5,6,7 bench\n"
        assert str(device.place).endswith("pinned to cores 4, 5, 6, 7; 2256 of 2400 MHz, governor ondemand)")


@pytest.mark.parametrize("command", ["verify", "bench"])
def test_a_dropped_connection(command, board, plain, cli):
    # In place of the artifact's program: write the start of a result, then end this connection's own sshd.
    (board.tools / "chmod").unlink()
    dying = shlex.quote("#!/bin/sh\nprintf DKRES; kill -9 $PPID")
    script(board.tools / "chmod", f'printf %s {dying} >"$2"; exec {shutil.which("chmod")} "$@"')
    assert f"the connection to {board.address} was lost" in cli(command, plain, "--device", board.address, status=2)


def test_a_board_that_does_not_answer(board, plain, cli):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        said = cli("verify", plain, "--device", f"{board.address}:{deaf.getsockname()[1]}", status=2)
    assert "cannot use ssh://" in said and "Connection refused" in said
