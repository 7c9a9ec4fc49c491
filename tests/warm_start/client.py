"""Stands in for `python`. The server runs the program, with this process's files, folder and environment."""

import json
import os
import socket
import sys

address, arguments = sys.argv[1], sys.argv[2:]
if not (arguments[0] == "-m" or arguments[0].endswith(".py")):
    os.execv(sys.executable, [sys.executable, *arguments])
with socket.socket(socket.AF_UNIX) as server:
    server.connect(address)
    socket.send_fds(server, [b"."], [0, 1, 2])
    server.sendall(json.dumps([arguments, os.path.realpath("."), dict(os.environ)]).encode() + b"\n")
    sys.exit(int(server.makefile().read()))
