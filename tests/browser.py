"""Drive a real Chromium through its DevTools pipe."""

import base64
import itertools
import json
import os
import subprocess
from contextlib import contextmanager

from tests.artifact.subjects import needs

QUIET = "disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"


class Page:
    def __init__(self, process):
        self._process, self._numbers, self._session = process, itertools.count(), {}
        target = self.send("Target.createTarget", url="about:blank")
        self._session = self.send("Target.attachToTarget", **target, flatten=True)
        self.send("Page.enable")

    def send(self, method, **params):
        number = next(self._numbers)
        self._process.stdin.write(
            json.dumps({"id": number, "method": method, "params": params, **self._session}).encode()
        )
        self._process.stdin.write(b"\0")
        self._process.stdin.flush()
        return self._wait(lambda message: message.get("id") == number)["result"]

    def _wait(self, is_wanted):
        while True:
            text = bytearray()
            while (byte := self._process.stdout.read(1)) != b"\0":
                assert byte, "Chromium ended"
                text += byte
            if is_wanted(message := json.loads(text)):
                return message

    def open(self, url):
        self.send("Page.navigate", url=url)
        self._wait(lambda message: message.get("method") == "Page.loadEventFired")

    def evaluate(self, script):
        answer = self.send(
            "Runtime.evaluate", expression=script, awaitPromise=True, returnByValue=True, userGesture=True
        )
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def until(self, condition):
        self.evaluate(f"""(async () => {{
            for (let tries = 0; !({condition}); await new Promise((done) => setTimeout(done, 50)))
                if (++tries > 1200) throw new Error(document.body.innerText);
        }})()""")

    def choose_file(self, path):
        found = self.send("Runtime.evaluate", expression="document.querySelector('[type=file]')")["result"]
        self.send("DOM.setFileInputFiles", files=[str(path)], objectId=found["objectId"])

    def screenshot(self, path):
        path.write_bytes(base64.b64decode(self.send("Page.captureScreenshot")["data"]))


@contextmanager
def chromium(profile):
    needs("chromium")
    flags = ["headless", "remote-debugging-pipe", f"user-data-dir={profile}", "window-size=900,760", *QUIET.split()]
    flags += ["no-sandbox"] * (os.geteuid() == 0)
    command = ["sh", "-c", 'exec chromium "$@" 3<&0 4>&1 </dev/null >/dev/null', "sh", *(f"--{flag}" for flag in flags)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            yield Page(process)
        finally:
            process.terminate()
