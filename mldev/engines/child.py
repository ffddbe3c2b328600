"""One child process that holds a model: the parent's handle on it, and the child's own loop."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from concurrent.futures import Future
from multiprocessing.connection import Connection
from typing import Self

import attrs

from mldev.engines.base import ProcessDied
from mldev.engines.channel import Channel, Parts, new_shared_memory, put_together, take_apart
from mldev.engines.orphans import (
    exit_when_cut,
    exit_with_starting_thread,
    kill_group,
    lead_a_group,
    lifeline,
)
from mldev.engines.outline import Outline
from mldev.engines.patience import Patience, alarm
from mldev.engines.pickling import Scope, dumps
from mldev.engines.program import Program
from mldev.engines.resident import Image, Resident, sendable
from mldev.graph.function import uncopied

_CHECK_SECONDS = 0.25  # A grandchild can keep a dead child's pipe open.
_GRACE_SECONDS = 1.0  # For one that has closed its pipe to say how it ends.
_LEAVING_SECONDS = 2.0  # For an idle one to flush its files and run its exit handlers.
_LEAVE: Parts = [b""]
_KILL = getattr(signal, "SIGKILL", signal.SIGTERM)


class Child:
    """It lives within a `with` block, whose thread must outlast it. Other threads may use it."""

    def __init__(self) -> None:
        self.given_up, self._is_new = False, True
        self._ended, self._in_use = threading.Event(), threading.Lock()

    def __enter__(self) -> Self:
        # loky's children are not forked, which can deadlock beside threads, and import no script.
        from loky.backend.process import LokyProcess

        with contextlib.ExitStack() as stack:
            ours, theirs = multiprocessing.Pipe()
            with theirs:
                memory = new_shared_memory()
                self._channel = Channel(ours, memory, borrows=False)
                stack.callback(self._channel.close)
                arguments = (
                    Channel(theirs, memory, borrows=True),
                    stack.enter_context(lifeline()),
                    multiprocessing.get_start_method(allow_none=True),
                )
                # `start()` refuses a daemonic parent, such as a web server's worker, for fear of
                # orphans. It also lets multiprocessing reap and end the child behind our back.
                process = LokyProcess(target=_serve, args=arguments, daemon=False)
                self._process = process._Popen(process)
            self._held = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self.wait()
        kill_group(self._process.pid)
        with self._in_use:
            self._held.close()

    @property
    def usable(self) -> bool:
        return not (self.given_up or self._ended.is_set())

    def kill(self) -> None:
        if self.usable:
            self.given_up = True
            with contextlib.suppress(OSError):
                os.kill(self._process.pid, _KILL)

    def ask_to_leave(self) -> None:
        """For an idle one. It is killed if it takes long."""
        timer = threading.Timer(_LEAVING_SECONDS, self.kill)
        timer.daemon = True
        try:
            with self._in_use:
                self._channel.send(_LEAVE)
                self._held.callback(timer.cancel)
                timer.start()
        except (OSError, RuntimeError):  # It has died, or Python is exiting and starts no thread.
            self.kill()

    def wait(self) -> str:
        """On the thread of its block: wait until it has ended, and say how."""
        self._process.wait()
        self._ended.set()
        return self._how_it_ended()

    def load(self, image: Image, packed: bool, *, is_maker: bool) -> Outline | None:
        """On the thread of its block. The pickle is of a graph, or of a function that makes one."""
        try:
            self._channel.pipe.send((packed, is_maker))
            self._channel.pipe.send_bytes(image)
            reply: Outline | Exception | None = pickle.loads(self._channel.pipe.recv_bytes())
        except (EOFError, OSError):
            raise ProcessDied(f"its process {self.wait()}") from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def compute(self, job: Parts, wanted: Future[None], patience: Patience) -> Parts | None:
        """The reply, or None if it was dead before it began. Raises `ProcessDied`.

        Once `wanted` is cancelled, it is killed at the end of `patience`.
        """
        is_first, self._is_new = self._is_new, False
        began, reply = time.perf_counter(), None
        try:
            with alarm(wanted, began + patience.limit(is_first=is_first), self.kill):
                reply = self._exchange(job)
        finally:
            seconds = time.perf_counter() - began
            patience.note_run(seconds, is_first=is_first, finished=reply is not None)
        return reply

    def _exchange(self, job: Parts) -> Parts | None:
        began = False
        with self._in_use, contextlib.suppress(EOFError, OSError):
            if not self._ended.is_set():
                self._channel.send(job)
                self._await_message().pipe.recv_bytes()
                began = True
                return self._await_message().receive()
        self._ended.wait(_GRACE_SECONDS)
        self.kill()
        if began:
            raise ProcessDied(f"its process {self._how_it_ended()}")
        return None

    def _await_message(self) -> Channel:
        while not self._channel.pipe.poll(_CHECK_SECONDS):
            if self._ended.is_set():
                raise EOFError
        return self._channel

    def _how_it_ended(self) -> str:
        code = self._process.returncode if self._ended.is_set() else None
        if code is None:
            return "stopped answering"
        if self.given_up and code == -_KILL:
            return "was killed, since it seemed to hang"
        if code >= 0:
            return f"exited with code {code}"
        names = {each.value: each.name for each in signal.Signals}
        return f"was killed by {names.get(-code, f'signal {-code}')}"


def _serve(channel: Channel, line: Connection, start_method: str | None) -> None:
    exit_with_starting_thread()
    exit_when_cut(line)
    lead_a_group()
    # loky has made itself the default, which no process that the function spawns would know.
    multiprocessing.set_start_method(start_method, force=True)
    with contextlib.suppress(EOFError, ConnectionError):
        if resident := _load(channel.pipe, scope := Scope()):
            while True:
                channel.send(_answer(channel, resident, scope))


def _load(pipe: Connection, scope: Scope) -> Resident | None:
    (packed, is_maker), image = pipe.recv(), pipe.recv_bytes()
    resident = None
    reply: object = None
    try:
        graph = scope.loads(image)
        if is_maker:
            reply = Outline.of(graph := graph())
        resident = Resident(Program(attrs.evolve(graph, run=uncopied(graph.run)), packed=packed))
    except Exception as error:
        reply = error
    pipe.send_bytes(sendable(reply, dumps))
    return resident


def _answer(channel: Channel, resident: Resident, scope: Scope) -> Parts:
    parts = channel.receive()
    if not len(parts[0]):
        raise EOFError
    channel.pipe.send_bytes(b"")  # From here on, a death is the job's doing.
    try:
        outcome = resident.compute(put_together(parts, scope.loads))
    except Exception as error:
        outcome = error
    with contextlib.suppress(Exception):
        sys.stdout.flush()  # It may be killed before it has another chance.
    reply: Parts = sendable(outcome, take_apart)
    return reply
