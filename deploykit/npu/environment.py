"""The Python environment of Rockchip's toolkit, whose pins rule out sharing deploykit's own."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from platformdirs import user_data_path

from deploykit.errors import DeploykitError
from deploykit.machines import host
from deploykit.machines.systems.linux import LINUX

VERSION = "2.5.0"
PYTHONS = ("3.12", "3.11")  # it has no wheel for a later one
LICENCE = "https://github.com/airockchip/rknn-toolkit2/blob/master/LICENSE"
# The toolkit's own requirements do not resolve to a set that works, so it is installed without them.
REQUIREMENTS = [
    "fast-histogram",
    "numpy==1.26.4",
    "onnx==1.18.0",
    "onnxruntime",
    "opencv-python-headless<4.12",
    "protobuf==4.25.4",
    "psutil",
    "ruamel.yaml",
    "scipy",
    "setuptools<81",
    "torch==2.13.0",
    "tqdm",
]


def home() -> Path:
    return user_data_path("deploykit") / "rknn"


def chosen_python() -> Path | None:
    """The interpreter that `setup` last chose, if it is still there."""
    record = home() / "python.txt"
    python = Path(record.read_text(encoding="utf-8")) if record.exists() else None
    return python if python and python.is_file() else None


def toolkit_python() -> Path:
    if python := chosen_python():
        return python
    raise DeploykitError("NPU targets need Rockchip's toolkit, which is not set up. Run `deploykit setup rknn`.")


def base_python() -> str:
    """An interpreter that the toolkit can be installed for: this one, or else one on the PATH."""
    if LINUX not in host().systems:
        raise DeploykitError("Rockchip's toolkit runs only on Linux. Compile for the NPU there, or under WSL.")
    if (own := sysconfig.get_python_version()) in PYTHONS:
        return sys.executable
    for found in filter(None, (shutil.which(f"python{version}") for version in PYTHONS)):
        # pyenv puts a stand-in on the PATH even for a version that is not selected.
        if subprocess.run([found, "-c", ""], capture_output=True, check=False).returncode == 0:
            return found
    raise DeploykitError(
        f"Rockchip's toolkit needs Python {' or '.join(PYTHONS)}, and this is {own}. Put python{PYTHONS[0]} on the "
        f"PATH, such as with `uv python install {PYTHONS[0]}`, and run this again. deploykit itself can stay on {own}."
    )


def install(base: str) -> Path:
    """Make the environment from the interpreter `base`, and return its interpreter."""
    folder = home() / VERSION
    python = folder / "bin" / "python"
    pip = [str(python), "-m", "pip", "install", "--quiet"]
    _run("making the toolkit's environment", base, "-m", "venv", "--clear", folder)
    _run("installing the toolkit's requirements", *pip, *REQUIREMENTS)
    _run("installing the toolkit", *pip, "--no-deps", f"rknn-toolkit2=={VERSION}")
    return python


def interpreter(path: Path) -> Path:
    """Of an environment that the user names. A link is not followed, since that would leave the environment."""
    python = path.expanduser().absolute()
    python = python / "bin" / "python" if python.is_dir() else python
    if not python.is_file():
        raise DeploykitError(f"{python} does not exist. Give an environment that has rknn-toolkit2, or its Python.")
    return python


def choose(python: Path) -> None:
    """Use this interpreter from now on. It is recorded only once the toolkit loads in it."""
    _run(f"loading Rockchip's toolkit in {python}", python, "-I", "-c", "from rknn.api import RKNN")
    home().mkdir(parents=True, exist_ok=True)
    (home() / "python.txt").write_text(str(python), encoding="utf-8")


def _run(doing: str, *command: str | Path) -> None:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode:
        said = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        raise DeploykitError(f"failed while {doing}: {said[-1]}")
