"""Start a program and read its output, with its failure as a message."""

import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from tempfile import TemporaryFile
from typing import IO

from deploykit.errors import DeploykitError
from deploykit.machines import host


class ProgramFailed(DeploykitError):
    def __init__(self, status: int, said: str) -> None:
        cause = said or host().crash_name(status) or f"exit status {status}"
        super().__init__(f"the artifact's program failed: {cause}")
        self.status, self.said = status, said


@contextmanager
def output_of(
    command: Sequence[str], stdin: IO[bytes], environment: Mapping[str, str] | None = None
) -> Iterator[IO[bytes]]:
    with (
        TemporaryFile() as errors,
        subprocess.Popen(command, stdin=stdin, stdout=subprocess.PIPE, stderr=errors, env=environment) as process,
    ):
        assert process.stdout is not None
        try:
            yield process.stdout
        except DeploykitError:
            # Output that ends early is only a symptom: the program's own failure says more.
            if not _ended(process):
                process.kill()
                raise
            if not process.returncode:
                raise
        except BaseException:
            process.kill()
            raise
        if process.returncode is None:
            process.communicate()
        if process.returncode:
            raise ProgramFailed(process.returncode, last_lines(errors))


def pinning(cores: Sequence[int]) -> list[str]:
    """The arguments that keep an artifact's program on these cores."""
    return ["--cores", ",".join(map(str, cores))] if cores else []


def last_lines(file: IO[bytes]) -> str:
    """A library may give the cause of a failure some lines before the program reports it."""
    file.seek(0)
    return "\n".join(file.read().decode(errors="replace").strip().splitlines()[-8:])


def _ended(process: subprocess.Popen[bytes]) -> bool:
    try:
        process.wait(timeout=1)
    except subprocess.TimeoutExpired:
        return False
    return True
