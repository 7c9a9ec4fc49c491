"""examples/web, built as docs/web.md says, in a real browser."""

import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from safetensors.torch import load_file

import deploykit
from models.denoiser.net import DenoiserNet
from tests.browser import chromium

ROOT, RATE = Path(__file__).parents[2], 8000


@pytest.fixture
def address(tmp_path):
    model = deploykit.export(ROOT / "models/denoiser/deploy.toml", tmp_path / "denoiser.onnx").path
    artifact = deploykit.compile(model, tmp_path / "artifact", target="wasm32").artifact
    for folder in (ROOT / "examples/web", artifact / "js"):
        shutil.copytree(folder, tmp_path / "page", dirs_exist_ok=True)
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "page")
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def decibels(sound):
    return 10 * np.log10(np.mean(np.square(sound)))


@pytest.mark.slow
def test_the_page_denoises_and_switches(address, tmp_path):
    seconds, hiss = np.arange(4 * RATE) / RATE, np.random.default_rng(0).normal(0, 0.05, 4 * RATE)
    voice = (
        sum(np.sin(2 * np.pi * 120 * n * seconds) / n for n in range(2, 9)) * np.sin(2 * np.pi * seconds).clip(0) / 4
    )
    soundfile.write(tmp_path / "noisy.wav", noisy := np.float32(voice + hiss), RATE, "FLOAT")
    soundfile.write(tmp_path / "hiss.wav", hiss, RATE)
    (tmp_path / "notes.wav").write_text("not a sound")
    net = DenoiserNet()
    net.load_state_dict(load_file(ROOT / "models/denoiser/weights.safetensors"))
    clean = net(torch.from_numpy(noisy)[None]).detach().numpy()

    with chromium(tmp_path / "profile") as page:
        page.open(address)
        page.choose_file(tmp_path / "noisy.wav")
        page.until("!player.disabled")
        shown = page.evaluate("[...document.querySelectorAll('output')].map(({ value }) => parseFloat(value))")
        assert shown == pytest.approx([decibels(noisy), decibels(clean)], abs=0.15)
        page.screenshot(tmp_path / "page.png")

        page.choose_file(tmp_path / "notes.wav")
        page.until("player.disabled && document.body.innerText.includes('notes.wav: ')")

        page.choose_file(tmp_path / "hiss.wav")
        page.until("!player.disabled")
        page.evaluate("before.click(), play.click()")
        page.until(f"Math.abs(level.value - {decibels(hiss)}) < 1")
        page.evaluate("after.click()")
        page.until(f"level.value < {decibels(hiss) - 6} && level.value > -80")
