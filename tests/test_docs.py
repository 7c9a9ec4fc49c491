"""Each page's `sh` blocks run, in order, from the root of a clone."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.artifact.subjects import needs

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SCRIPTS = {page.name: "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)) for page in PAGES}
# What a script needs beyond `make demo`, by a word in it.
TOOLS = {
    "cc ": ["cc"],
    "cmake ": ["cmake", "make", "g++"],
    "aarch64.cmake": ["aarch64-linux-gnu-g++"],
    "pkg-config ": ["pkg-config"],
    "wasm32": ["node"],
    "cortex-m": ["qemu-system-arm"],
    "toolchain.cmake": ["arm-none-eabi-gcc"],
}


def quick_or_slow(page):
    return pytest.param(page, marks=[] if page in ("README.md", "tutorial.md") else pytest.mark.slow)


@pytest.mark.parametrize("page", [quick_or_slow(page) for page, script in SCRIPTS.items() if script])
def test_the_commands_work(page, tmp_path):
    needs(*(program for word, programs in TOOLS.items() if word in SCRIPTS[page] for program in programs))
    for folder in ("models", "calibration", "examples", "targets"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-euxo", "pipefail", "-c", SCRIPTS[page]],
        cwd=tmp_path,
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    links = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_tutorial_quotes_its_files():
    files = [path.read_text() for path in (ROOT / "examples/tutorial").iterdir() if path.is_file()]
    blocks = re.findall(r"```(?:python|toml|c)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    assert blocks and [block for block in blocks if not any(block in file for file in files)] == []


def test_the_page_of_errors_quotes_real_messages():
    source = "".join(path.read_text() for path in (ROOT / "deploykit").rglob("*.py"))
    quoted = re.findall(r'^\| "(.*?)" \|', (ROOT / "docs/errors.md").read_text(), re.MULTILINE)
    assert quoted and [message for message in quoted if message not in source] == []
