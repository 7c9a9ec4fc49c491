"""Imports PyTorch, TVM and deploykit once, and runs each client's program in a copy of itself."""

import atexit
import gc
import json
import os
import runpy
import socket
import socketserver
import sys
import traceback
from importlib import import_module
from pathlib import Path

import numpy as np
import torch

import deploykit

FOLDER = Path(sys.argv[1])
SLOW_TO_IMPORT = ["torch._dynamo", "deploykit.cli", "deploykit.frontends.pytorch", "deploykit.compiler"]


class Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    pass


class Request(socketserver.StreamRequestHandler):
    def handle(self):
        _, files, _, _ = socket.recv_fds(self.request, 1, 3)
        arguments, folder, environment = json.loads(self.rfile.readline())
        if child := os.fork():
            self.wfile.write(b"%d" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            return
        for number, file in enumerate(files):
            os.dup2(file, number)
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(environment, ORT_DISABLE_TELEMETRY="1")
        sys.executable = str(FOLDER / "python")
        torch.seed()
        np.random.seed()
        status = run(arguments)
        atexit._run_exitfuncs()
        sys.stdout.flush()
        os._exit(status)


def run(arguments):
    """As `python` does, down to the exit status."""
    is_module = arguments[0] == "-m"
    sys.argv = arguments[is_module:]
    first = Path.cwd() if is_module else Path(arguments[0]).resolve().parent
    sys.path[:0] = [str(first), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    try:
        if is_module:
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(str(Path(sys.argv[0]).resolve()), run_name="__main__")
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


for name in SLOW_TO_IMPORT:
    import_module(name)
for name in deploykit.__all__:
    getattr(deploykit, name)
gc.freeze()  # or each copy's first collection would write to all of its pages
with Server(str(FOLDER / "socket"), Request) as server:
    print("ready", flush=True)
    server.serve_forever()
