"""`--device gdb://`, against qemu's own GDB server. A relay in front of it plays a probe's server, or a broken one."""

import re
import socket
import subprocess
import threading
from contextlib import ExitStack, contextmanager, suppress
from functools import cache

import numpy as np
import onnx
import pytest

import deploykit
from deploykit import DeploykitError
from deploykit.cli.bench import describe
from deploykit.machines import find_target
from deploykit.machines.systems.bare_metal.probe import remote
from tests import graphs
from tests.artifact.subjects import needs

FLASH, BLOCK = 0x2100_0000, 0x800  # RAM that qemu's Cortex-M4 board has, and that the relay calls flash
MAP = f"""<memory-map><memory type="ram" start="0x20000000" length="0x10000"/>
    <memory type='flash' start='0x20010000' length='0x1000'><property name="blocksize">0x1000</property></memory>
    <memory type="flash" start="{FLASH:#x}" length="0x40000"> <property name="blocksize">{BLOCK:#x}</property></memory>
</memory-map>"""


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(remote, "WORK_SECONDS", remote.ANSWER_SECONDS)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gdb")
    onnx.save(graphs.step_model(), folder / "step.onnx")
    deploykit.export(folder / "step.onnx", folder / "fp32.onnx", state={"h": "hn"})
    deploykit.quantize(folder / "fp32.onnx", folder / "net.onnx")
    return cache(lambda core: deploykit.compile(folder / "net.onnx", folder / core, target=core).artifact)


@pytest.fixture(scope="module")
def data():
    """One stream of three calls. Each halt of qemu takes milliseconds."""
    return [{"token": np.int64([3, 10, 0]).reshape(3, 1, 1)}]


@contextmanager
def qemu(core):
    """The port of a board with nothing loaded."""
    target = find_target(core)
    needs(target.system.qemu)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = [
            "-chardev",
            f"socket,id=gdb,fd={listener.fileno()},server=on,wait=off,nodelay=on",
            "-gdb",
            "chardev:gdb",
        ]
        command = [*target.system.emulator(target).command, "-S", *server]
        with subprocess.Popen(command, pass_fds=[listener.fileno()], stderr=subprocess.DEVNULL) as process:
            try:
                yield listener.getsockname()[1]
            finally:
                process.kill()


@contextmanager
def serving(talk):
    """The address of a server that hands its one connection to `talk`."""

    def serve():
        with suppress(OSError, DeploykitError), listener.accept()[0] as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            talk(connection)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield f"gdb://127.0.0.1:{listener.getsockname()[1]}"


class Relay:
    """As a probe's server: it has a map, programs only erased flash, compresses its answers and talks unasked."""

    def __init__(self, board, last_request=None):
        self.board, self.last_request, self.requests, self.erased = board, last_request, [], range(0)

    def __call__(self, connection):
        received = b""
        while more := connection.recv(1 << 16):
            *requests, received = re.split(rb"#..", received + more, flags=re.DOTALL)
            for request in (each.partition(b"$")[2] for each in requests):
                self.requests.append(request)
                if self.requests.count(b"c") == self.last_request:
                    return
                answer = self.answer(request).replace(b"00000000", b"0*!000")
                connection.sendall(b"+$O6869#2c$%s#%02x" % (answer, sum(answer) % 256))

    def answer(self, request):
        name, _, rest = request.partition(b":")
        if request.startswith(b"qXfer:memory-map"):
            start = int(request.split(b":")[-1].split(b",")[0], 16)
            return (b"m" if start + 100 < len(MAP) else b"l") + MAP[start : start + 100].encode()
        if name == b"vFlashErase":
            start, size = (int(number, 16) for number in rest.split(b","))
            self.erased = range(start, start + size)
            return b"E01" if start % BLOCK or size % BLOCK else b"OK"
        if name == b"vFlashWrite":
            start, _, escaped = rest.partition(b":")
            data = re.sub(rb"}(.)", lambda found: bytes([found[1][0] ^ 32]), escaped, flags=re.DOTALL)
            self.board.write(int(start, 16), data)
            return b"OK" if int(start, 16) + len(data) - 1 in self.erased else b"E01"
        own = {b"vFlashDone": b"OK", b"qqemu.sstepbits": b""}
        return own[request] if request in own else self.board.ask(request, stops=request in (b"c", b"?"))


@pytest.fixture
def probe():
    """Gives a relay to a Cortex-M4, and its address."""

    def start(**options):
        board = stack.enter_context(remote.gdb_remote("127.0.0.1", stack.enter_context(qemu("cortex-m4")), "qemu"))
        return (relay := Relay(board, **options)), stack.enter_context(serving(relay))

    with ExitStack() as stack:
        yield start


def written(relay):
    return [int(request[1:].split(b",")[0], 16) for request in relay.requests if request.startswith(b"M")]


@pytest.mark.parametrize("core", ["cortex-m4", pytest.param("cortex-m0plus", marks=pytest.mark.slow), "rv32imc"])
def test_it_verifies_and_counts_cycles(library, data, core):
    folder = library(core)
    with qemu(core) as port:
        device = f"GDB://127.0.0.1:{port}"
        verification, result = (
            deploykit.verify(folder, data, device=device),
            deploykit.bench(folder, data, device=device, profile=True),
        )
    assert verification.accuracy.snr == deploykit.verify(folder, data).accuracy.snr > 25
    assert verification.place.kind == "emulator" and result.speed is None and result.counts is None
    # Under qemu an instruction takes 128 ns, and these boards' counters run at 25, 16 and 1,000 MHz.
    per_instruction = {"cortex-m4": 3.2, "cortex-m0plus": 2.048, "rv32imc": 128}[core]
    assert result.cycles.median == pytest.approx(
        deploykit.bench(folder, data).counts.instructions * per_instruction, rel=0.03
    )
    assert 0.8 < sum(kernel.cycles for kernel in result.cycles.kernels) / result.cycles.median < 1.01
    assert 0 < result.memory.stack_measured <= result.memory.stack


@pytest.mark.slow
def test_build_reports_the_cycles(data, tmp_path):
    onnx.save(graphs.step_model(), tmp_path / "step.onnx")
    with qemu("rv32imc") as port:
        keys = {"target": "rv32imc", "device": f"gdb://127.0.0.1:{port}", "state": {"h": "hn"}}
        result = deploykit.build(tmp_path / "step.onnx", tmp_path / "build", data=data, fp32=True, **keys)
    cycles = result.targets[0].benchmark.cycles
    assert result.passed and f"{cycles.median:,} cycles" in result.report.read_text(encoding="utf-8")


def test_a_board_is_timed_from_ram_and_its_flash_is_left_alone(library, data, probe, capsys):
    relay, device = probe()
    result = deploykit.bench(library("cortex-m4"), data, device=device, max_time="1s")
    describe(result)
    assert f"takes {result.cycles.median:,} cycles" in capsys.readouterr().out
    assert result.speed.place.kind == "board" and "on the board" in result.time_check.finding
    assert result.speed.deploykit.median == pytest.approx(result.cycles.median / 168e6)
    assert all(0x2000_0000 <= address < 0x2001_0000 for address in written(relay))
    assert not any(request.startswith(b"vFlash") for request in relay.requests)


def test_a_model_too_large_for_ram_goes_to_flash_only_when_told_to(library, data, probe):
    folder, (relay, device) = library("cortex-m4"), probe()
    with pytest.raises(DeploykitError, match=r"need over .* of RAM, .* erases your firmware.*\?flash="):
        deploykit.verify(folder, data, device=f"{device}?ram=0x2000d000")
    assert not relay.erased
    relay, device = probe()
    verification = deploykit.verify(folder, data, device=f"{device}?ram=0x2000d000&flash={FLASH:#x}")
    assert verification.accuracy.snr > 25 and relay.erased.start == FLASH and max(written(relay)) < 0x2001_0000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("ram=0x20010000", "has no RAM at 0x20010000"),
        ("ram=0x70000000", "has no RAM at 0x70000000"),
        (f"flash={FLASH + 0x400:#x}", "in whole blocks"),
        (f"flash={FLASH + 0x3F800:#x}", "in whole blocks"),
    ],
)
def test_a_wrong_address_erases_nothing(library, probe, options, message):
    relay, device = probe()
    with pytest.raises(DeploykitError, match=message):
        deploykit.verify(library("cortex-m4"), device=f"{device}?{options}")
    assert not relay.erased and 0x2001_0000 not in written(relay)


def test_run_gives_the_emulators_bits_from_memory_that_has_no_map(library, data, tmp_path):
    folder = library("cortex-m4")
    with qemu("cortex-m4") as port:
        deploykit.run(folder, data, tmp_path / "a", device=f"gdb://127.0.0.1:{port}?flash={FLASH:#x}")
    deploykit.run(folder, data, tmp_path / "b")
    (got,), (wanted,) = ([dict(np.load(path)) for path in (tmp_path / each).glob("*.npz")] for each in "ab")
    np.testing.assert_equal(got, wanted)


def test_a_dropped_connection_is_an_error(library, probe):
    _, device = probe(last_request=3)
    with pytest.raises(DeploykitError, match=f"the connection to {device} was lost"):
        deploykit.verify(library("cortex-m4"), device=device)


@pytest.mark.parametrize(
    ("greeting", "message"),
    [(b"Open On-Chip Debugger\r\n> ", "not answer as a GDB server"), (b"", "stopped answering")],
)
def test_a_server_of_another_kind_is_an_error(library, monkeypatch, greeting, message):
    def talk(connection):
        connection.sendall(greeting)
        while connection.recv(100):
            pass

    monkeypatch.setattr(remote, "ANSWER_SECONDS", 0.3)
    with serving(talk) as device, pytest.raises(DeploykitError, match=message):
        deploykit.verify(library("cortex-m4"), device=device)


def test_a_server_that_is_not_running_is_an_error(library):
    with socket.socket() as held, pytest.raises(DeploykitError, match=r"cannot reach .* Start the probe's GDB server"):
        held.bind(("127.0.0.1", 0))
        deploykit.verify(library("cortex-m4"), device=f"gdb://127.0.0.1:{held.getsockname()[1]}")


def test_another_core_or_system_is_refused(library, probe):
    relay, device = probe()
    with pytest.raises(DeploykitError, match="runs libraries for bare metal"):
        deploykit.verify(library("host"), device=device)
    with pytest.raises(DeploykitError, match="another kind of core"):
        deploykit.verify(library("rv32imc"), device=device)
    assert not written(relay)


@pytest.mark.parametrize(
    "rest", ["", "127.0.0.1", "127.0.0.1:0", "127.0.0.1:70000", "127.0.0.1:1?flash", "a:b@127.0.0.1:1"]
)
def test_a_malformed_address_is_refused_before_any_connection(library, monkeypatch, rest):
    monkeypatch.delattr(socket, "create_connection")
    with pytest.raises(DeploykitError, match="Write gdb://localhost:3333"):
        deploykit.verify(library("cortex-m4"), device=f"gdb://{rest}")
