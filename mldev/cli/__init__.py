"""The `mldev` command. Each subcommand is the function of that name in the file of that name."""

import contextlib
import importlib
import io
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

import mldev
from mldev.cli.output import print_error
from mldev.errors import MLDevError

COMMANDS = ("demo", "info", "run", "trace", "compare", "test", "load", "plan", "profile")

_INTERRUPTED = 130
_SECONDS_TO_UNWIND = 0.7


def main() -> NoReturn:
    """Run the command line and exit."""
    _exit_if_stuck_after_interrupt()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may not fit the locale.
    try:
        status = invoke(sys.argv[1:])
    except KeyboardInterrupt:
        status = _INTERRUPTED
    if status == _INTERRUPTED:
        # An orderly exit would wait for threads, or tear the interpreter down under a kernel.
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(status)
    sys.exit(status)


def invoke(arguments: Sequence[str]) -> int:
    """Run one command line in this process, and return its exit status."""
    arguments = list(arguments) or ["--help"]
    command = arguments[0]
    try:
        if command == "test":
            from mldev.cli.test import without_eal_options

            arguments[1:] = without_eal_options(arguments[1:])
        status = _application(command)(arguments, prog_name="mldev", standalone_mode=False)
    except typer.TyperException as error:
        print_error(error.format_message())
    except OSError as error:
        print_error(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except MLDevError as error:
        print_error(str(error))
    except MemoryError as error:
        print_error(f"out of memory. {error}")
    else:
        return status if isinstance(status, int) else 0
    # Scripts written for dpdk-test-mldev expect 1. Elsewhere 1 is a verdict, such as "differs".
    return 1 if command == "test" else 2


def _application(command: str) -> typer.Typer:
    application = typer.Typer(
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    application.callback()(_mldev)
    # Importing only the command that runs keeps start-up short.
    needed = [command] if command in COMMANDS else [] if command == "--version" else COMMANDS
    for name in needed:
        application.command(name)(getattr(importlib.import_module(f"mldev.cli.{name}"), name))
    return application


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"mldev {mldev.__version__}")
        raise typer.Exit


def _mldev(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """A software inference accelerator for async Python.

    Example: mldev demo
    """


def _exit_if_stuck_after_interrupt() -> None:
    """Python acts on Ctrl-C only between bytecodes, but writes to the wake-up socket at once."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)

    def watch() -> None:
        with reader, writer:
            while signal.SIGINT not in reader.recv(64):
                pass
            time.sleep(_SECONDS_TO_UNWIND)
            os._exit(_INTERRUPTED)

    threading.Thread(target=watch, name="mldev-interrupt", daemon=True).start()
