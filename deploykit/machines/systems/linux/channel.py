"""Answer, from Python, a library that stands in for a device's driver. channel.h is the library's end."""

import socketserver
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from io import BufferedIOBase
from pathlib import Path

Conversation = Callable[[BufferedIOBase, BufferedIOBase], None]  # reads from the first, and writes to the second


@contextmanager
def serving(converse: Conversation, libraries: Path) -> Iterator[dict[str, str]]:
    """The environment in which a program loads what is in the folder `libraries`, and each channel gets an answer."""
    failures: list[Exception] = []

    class Handler(socketserver.StreamRequestHandler):
        def handle(self) -> None:
            try:
                with suppress(EOFError, ConnectionError):
                    converse(self.rfile, self.wfile)
            except Exception as failure:
                failures.append(failure)

    path = str(libraries / "socket")
    with socketserver.ThreadingUnixStreamServer(path, Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield {"LD_LIBRARY_PATH": str(libraries), "DEPLOYKIT_CHANNEL": path}
        finally:
            server.shutdown()
            if failures:  # the cause of whatever the program then complained of
                raise failures[0]
