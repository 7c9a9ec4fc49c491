"""The npm package in a real Vite project, in a real browser."""

import json
import re
import subprocess
from contextlib import contextmanager

import pytest

from tests.artifact.subjects import needs, tool
from tests.browser import chromium

PAGE = """<script type="module">
import { load } from "tagger";
load().then((model) => (document.title = "loaded"), (error) => (document.title = error.message));
</script>"""


@contextmanager
def served(app, command):
    options = ["--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen(["vite", command, *options], cwd=app, stdout=subprocess.PIPE, text=True) as server:
        try:
            lines = (re.sub(r"\x1b\[\d+m", "", line) for line in server.stdout)
            yield next(found[0] for line in lines if (found := re.search(r"http://127\S+", line)))
        finally:
            server.terminate()


@pytest.mark.slow
@pytest.mark.parametrize("copied", [False, True])
def test_the_package_loads_in_development_and_in_production(tagger_for, tmp_path, copied):
    needs("vite", "npm")
    (app := tmp_path / "app").mkdir()
    (app / "package.json").write_text(json.dumps({"name": "app"}))
    (app / "index.html").write_text(PAGE)
    options = ["--offline", "--no-audit", f"--install-links={str(copied).lower()}"]
    tool("npm", "install", *options, tagger_for("wasm32") / "js", cwd=app)
    tool("vite", "build", "--assetsInlineLimit", "0", cwd=app)
    (wasm,), (script,) = (list(app.glob(f"dist/assets/*.{suffix}")) for suffix in ("wasm", "js"))
    assert script.stat().st_size < wasm.stat().st_size
    with chromium(tmp_path / "profile") as page:
        for command in ("dev", "preview"):
            with served(app, command) as address:
                page.open(address)
                page.until("document.title")
                assert page.evaluate("document.title") == "loaded"
