"""Ending a command at Ctrl-C or SIGTERM: promptly, and with no partial file left."""

import os
import signal
import socket
import threading
import time
from typing import NoReturn

from mldev.files.outputs import discard_partial_files

INTERRUPTED = 128 + signal.SIGINT

_ENDING = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_SECONDS_TO_UNWIND = 0.7


class Interruption:
    """Makes the signals that end a process unwind it as Ctrl-C does, or exit if that is stuck."""

    def __init__(self) -> None:
        self._status: int = INTERRUPTED
        for number in _ENDING:
            if signal.getsignal(number) is signal.SIG_DFL:  # nohup's choice stands.
                signal.signal(number, self._interrupt)
        # Python runs a handler only between bytecodes, but writes to this socket at once.
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
        threading.Thread(target=self._watch, name="mldev-interrupt", daemon=True).start()

    def exit(self) -> NoReturn:
        """An orderly exit would wait for threads, or tear the interpreter down under a kernel."""
        discard_partial_files()
        os._exit(self._status)

    def _interrupt(self, number: int, _frame: object) -> None:
        self._status = 128 + number
        raise KeyboardInterrupt

    def _watch(self) -> None:
        while (number := self._reader.recv(1)[0]) not in (signal.SIGINT, *_ENDING):
            pass
        self._status = 128 + number
        time.sleep(_SECONDS_TO_UNWIND)
        self.exit()
