"""Each page's `sh` blocks run, in order, from the root of a clone. Its other commands are checked without running."""

import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import typer

from deploykit import cli
from tests.artifact.subjects import needs
from tests.warm_start import warm_environment

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
SCRIPTS = {page.name: "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)) for page in PAGES}
# What a script needs beyond `make demo`, by a word in it.
TOOLS = {
    "cc ": ["cc"],
    "cmake ": ["cmake", "make", "g++"],
    "aarch64.cmake": ["aarch64-linux-gnu-g++"],
    "pkg-config ": ["pkg-config"],
    "mingw32-gcc": ["x86_64-w64-mingw32-gcc"],
    "wasm32": ["node"],
    "cortex-m": ["qemu-system-arm"],
    "toolchain.cmake": ["arm-none-eabi-gcc"],
}


@pytest.fixture(scope="module")
def warm():
    with warm_environment() as environment:
        yield environment


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page, script in SCRIPTS.items() if script])
def test_the_commands_work(page, warm, tmp_path):
    """The README's commands each start a Python of their own, as they do for a user."""
    needs(*(program for word, programs in TOOLS.items() if word in SCRIPTS[page] for program in programs))
    for folder in ("models", "calibration", "examples", "targets"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    cold = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(
        ["bash", "-euxo", "pipefail", "-c", SCRIPTS[page]],
        cwd=tmp_path,
        env=cold if page == "README.md" else warm,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def unknown_in(command):
    """What a command line names that this clone does not have."""
    words = shlex.split(command, comments=True)
    flags = [word for word in words if word.startswith("--")]
    match words:
        case ["deploykit", name, *_]:
            commands = typer.main.get_command(cli._app()).commands
            if name not in commands:
                return [name]
            known = {flag for option in commands[name].params for flag in (*option.opts, *option.secondary_opts)}
            return [flag for flag in flags if flag not in known]
        case ["python", "-m", module, *_] if module not in ("http.server", "tf2onnx.convert"):
            path = ROOT / module.replace(".", "/")
            file = path / "__main__.py" if path.is_dir() else path.with_suffix(".py")
            return [flag for flag in flags if f'"{flag}"' not in file.read_text()] if file.exists() else [module]
        case ["python" | "sh", file, *_] | ["pip", "install", *_, "-r", file] if file != "-m":
            return [] if (ROOT / file).exists() else [file]
        case ["pip", "install", requirement] if extra := re.fullmatch(r"\.\[(\w+)\]", requirement):
            extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
            return [] if extra[1] in extras else [requirement]
        case ["make", target]:
            return [] if f"\n{target}:" in (ROOT / "Makefile").read_text() else [target]
    return []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_that_cannot_run_here_name_what_exists(page):
    blocks = "".join(re.findall(r"```text\n(.*?)```", page.read_text(), re.DOTALL))
    quoted = re.findall(r"`((?:deploykit|python|sh|pip|make) [^`]+)`", prose(page))
    assert {line: unknown for line in [*blocks.splitlines(), *quoted] if (unknown := unknown_in(line))} == {}


@pytest.mark.parametrize(
    "command",
    [
        "deploykit convert",
        "deploykit verify --fast",
        "python -m models.nothing",
        "python -m benchmarks --fast",
        "python nothing.py",
        "pip install --no-deps -r nothing.txt",
        'pip install ".[jax]"',
        "make nothing",
    ],
)
def test_a_wrong_command_is_noticed(command):
    assert unknown_in(command)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    broken = []
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{file}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT).as_posix()})" not in readme] == []


def test_the_tutorial_quotes_its_files():
    files = [path.read_text() for path in (ROOT / "examples/tutorial").iterdir() if path.is_file()]
    blocks = re.findall(r"```(?:python|toml|c)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    assert blocks and [block for block in blocks if not any(block in file for file in files)] == []


def test_the_page_of_targets_quotes_its_file():
    assert (ROOT / "examples/board.toml").read_text() in (ROOT / "docs/targets.md").read_text()


def test_the_page_of_errors_quotes_real_messages():
    source = "".join(path.read_text() for path in (ROOT / "deploykit").rglob("*.py"))
    quoted = re.findall(r'^\| "(.*?)" \|', (ROOT / "docs/errors.md").read_text(), re.MULTILINE)
    assert quoted and [message for message in quoted if message not in source] == []
