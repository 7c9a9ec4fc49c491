"""A `python` and a `deploykit` that start at once. On a small model, imports are most of a command's time."""

import os
import shlex
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

HERE = Path(__file__).parent


@contextmanager
def warm_environment():
    """This process's environment, with those two commands first on the PATH."""
    with TemporaryDirectory() as folder:
        client = shlex.join([sys.executable, "-P", str(HERE / "client.py"), f"{folder}/socket"])
        for name, arguments in ("python", ""), ("deploykit", "-m deploykit"):
            Path(folder, name).write_text(f'#!/bin/sh\nexec {client} {arguments} "$@"\n')
            Path(folder, name).chmod(0o755)
        with subprocess.Popen([sys.executable, "-P", HERE / "server.py", folder], stdout=subprocess.PIPE) as server:
            try:
                assert server.stdout.readline() == b"ready\n"
                yield os.environ | {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
            finally:
                server.kill()
