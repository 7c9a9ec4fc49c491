"""A board, reached through the system's ssh. It needs a POSIX shell and nothing more.

One session stays open for as long as the board is in use. The others share its connection, so a password is asked
for once. It owns the folder on the board, and removes it however the connection ends.
"""

import re
import shlex
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO

from deploykit.errors import DeploykitError
from deploykit.harness.processes import ProgramFailed, last_line, output_of, pinning
from deploykit.harness.provenance import Core, Place
from deploykit.machines import Target
from deploykit.machines.systems.linux.host import cpu_name

ADDRESS = re.compile(
    r"ssh://(?:(?P<user>\w[\w.@-]*)@)?(?:(?P<host>\w[\w.-]*)|\[(?P<ipv6>[0-9a-f:.]+(?:%\w+)?)\])(?::(?P<port>\d{1,5}))?/?",
    re.IGNORECASE,
)
# Without these, a board that loses power leaves ssh waiting for hours.
TIMEOUTS = ["-o", "ConnectTimeout=20", "-o", "ServerAliveInterval=5", "-o", "ServerAliveCountMax=6"]
NOT_EXECUTABLE, SSH_FAILED = 126, 255
# A login script may print anything first.
MARK = "deploykit-output-follows"
HOLD_FOLDER = f"""
folder=$(mktemp -d "${{TMPDIR:-/tmp}}/deploykit.XXXXXX") || exit
trap 'rm -rf "$folder"' EXIT
trap exit HUP INT PIPE TERM
echo {MARK}
echo "$folder"
cat >/dev/null
"""
READ_CLOCKS = """
cd /sys/devices/system/cpu || exit 0
for core in cpu[0-9]*; do
    echo $core $(cd $core/cpufreq && cat scaling_cur_freq cpuinfo_max_freq scaling_governor)
done
"""


class Board:
    def __init__(self, address: str, ssh: list[str], folder: str, target: Target) -> None:
        self._address, self._ssh, self._target = address, ssh, target
        self._program = f"{folder}/run"
        architecture, _, cpuinfo = self._read("uname -m; cat /proc/cpuinfo").partition("\n")
        self._check(architecture, set(cpuinfo.split()))
        self._cpu = cpu_name(cpuinfo, architecture)
        present = {int(index) for index in re.findall(r"^processor\s*:\s*(\d+)", cpuinfo, re.MULTILINE)}
        self._pinned = tuple(core for core in target.cores if core in present)

    @property
    def place(self) -> Place:
        """The clocks are those of this moment, so ask right after the work."""
        found = re.findall(r"^cpu(\d+) (\d+) (\d+) (\S+)$", self._read(READ_CLOCKS), re.MULTILINE)
        cores = [
            Core(int(index), int(now) // 1000, int(most) // 1000, governor) for index, now, most, governor in found
        ]
        used = tuple(core for core in cores if core.index in self._pinned or not self._pinned)
        return Place("board", f"{self._address}, {self._cpu}", self._pinned, used)

    def install(self, program: Path) -> None:
        remote = shlex.quote(self._program)
        with program.open("rb") as file, self._shell(f"cat >{remote} && chmod +x {remote}", file):
            pass

    @contextmanager
    def launch(self, arguments: Sequence[str], stdin: IO[bytes]) -> Iterator[IO[bytes]]:
        with self._shell(shlex.join(["exec", self._program, *pinning(self._pinned), *arguments]), stdin) as output:
            yield output

    def _check(self, architecture: str, features: set[str]) -> None:
        target = self._target
        advice = "Compile for the board's own target; `deploykit targets` lists them."
        if not target.architecture.is_called(architecture):
            raise DeploykitError(
                f"{self._address} is {architecture}, but {target.name} code is {target.architecture.name}. {advice}"
            )
        if lacking := [flag for flag in target.instructions.cpu_flags if flag not in features]:
            raise DeploykitError(f"{self._address} lacks {', '.join(lacking)}, which {target.name} code uses. {advice}")

    def _read(self, script: str) -> str:
        with TemporaryFile() as nothing, self._shell(script, nothing) as output:
            return output.read().decode(errors="replace")

    @contextmanager
    def _shell(self, script: str, stdin: IO[bytes]) -> Iterator[IO[bytes]]:
        try:
            with output_of([*self._ssh, _for_any_shell(f"echo {MARK}; {script}")], stdin) as output:
                _skip_to_mark(output)
                yield output
        except ProgramFailed as failure:
            if failure.status == SSH_FAILED:
                raise DeploykitError(
                    f"the connection to {self._address} was lost ({failure.said or 'ssh gave no reason'}). "
                    "Check the board's power and network, and run the command again."
                ) from failure
            if failure.status == NOT_EXECUTABLE:
                raise DeploykitError(
                    f"{self._address} would not start the artifact's program ({failure.said}). "
                    "If its /tmp is mounted noexec, set TMPDIR there to another folder."
                ) from failure
            raise


@contextmanager
def connect(address: str, target: Target) -> Iterator[Board]:
    """A board that can run the target's code."""
    destination = _destination(address)
    if not shutil.which("ssh"):
        raise DeploykitError("reaching a board needs ssh. Install it: sudo apt-get install openssh-client")
    # A socket's path has to be short, which TMPDIR need not be.
    with TemporaryDirectory(prefix="deploykit-", dir="/tmp") as sockets, TemporaryFile() as errors:
        ssh = ["ssh", "-T", "-S", f"{sockets}/ssh", "-o", "ControlPersist=no", "-o", "RemoteCommand=none", *TIMEOUTS]
        first = [*ssh, "-o", "ControlMaster=yes", *destination, _for_any_shell(HOLD_FOLDER)]
        with subprocess.Popen(first, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors) as holder:
            assert holder.stdin is not None and holder.stdout is not None
            try:
                _skip_to_mark(holder.stdout)
                if not (folder := holder.stdout.readline().decode().rstrip("\n")):
                    holder.wait()
                    raise DeploykitError(
                        f"cannot use {address}: {last_line(errors).rstrip('.') or 'it ran no command'}. "
                        f"Check that `ssh {address} mktemp -d` works."
                    )
                yield Board(address, [*ssh, "-o", "ControlMaster=no", *destination], folder, target)
            finally:
                holder.stdin.close()
                with suppress(subprocess.TimeoutExpired):
                    holder.wait(timeout=5)
                holder.kill()


def _destination(address: str) -> list[str]:
    if not (parts := ADDRESS.fullmatch(address)):
        raise DeploykitError("--device is not a board's address. Write ssh://user@board or ssh://user@board:port.")
    options = [word for flag, key in (("-l", "user"), ("-p", "port")) if parts[key] for word in (flag, parts[key])]
    return [*options, "--", parts["host"] or parts["ipv6"]]


def _for_any_shell(script: str) -> str:
    return shlex.join(["exec", "sh", "-c", script])


def _skip_to_mark(output: IO[bytes]) -> None:
    for line in output:
        if line.endswith(f"{MARK}\n".encode()):
            return
