"""What every Unix host has in common."""

import os
import signal
import sys
import threading
from collections.abc import Callable

from deploykit.errors import current_stage
from deploykit.machines.systems.base import INTERRUPTED, Host


class PosixHost(Host):
    socket_folder = "/tmp"

    def crash_name(self, status: int) -> str | None:
        return signal.strsignal(-status) if status < 0 else None

    def supervise(self, work: Callable[[], int]) -> int:
        """The work runs in a child process, so this returns twice: in the child, and then in the parent."""
        lifeline, held = os.pipe()
        if child := os.fork():
            return _watch(child)
        os.close(held)
        threading.Thread(target=_die_with_parent, args=[lifeline], daemon=True).start()
        _on_stop(_interrupt)
        try:
            return work()
        except KeyboardInterrupt:
            return INTERRUPTED


def _watch(child: int) -> int:
    stops: list[int] = []

    def forward(number: int, frame: object) -> None:
        # Python hears no signal during a long native call, so a second Ctrl-C does not wait for it.
        os.kill(child, signal.SIGKILL if stops and number == signal.SIGINT else number)
        stops.append(number)

    _on_stop(forward)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    _on_stop(lambda number, frame: None)
    if stops and status:
        print("Interrupted.", file=sys.stderr)
        return 128 + stops[0]
    if status >= 0:
        return status
    place = f" while {doing}" if (doing := current_stage()) else ""
    advice = "Memory may have run out." if status == -signal.SIGKILL else "Run again with --debug to see where."
    cursor = "\x1b[?25h\n" if sys.stderr.isatty() else ""  # the progress display had hidden it
    print(f"{cursor}error: crashed{place} ({signal.strsignal(-status)}). {advice}", file=sys.stderr)
    return 2


def _on_stop(handler: Callable[[int, object], None]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, handler)


def _interrupt(number: int, frame: object) -> None:
    # Ctrl-C arrives twice, from the terminal and from the parent. The second must not cut the clean-up short.
    _on_stop(lambda number, frame: None)
    raise KeyboardInterrupt


def _die_with_parent(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.kill(os.getpid(), signal.SIGKILL)
