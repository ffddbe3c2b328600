"""The `mldev` command. Each subcommand is the function of that name in the file of that name."""

import contextlib
import importlib
import io
import os
import sys
import traceback
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

import mldev
from mldev.cli.output import print_error
from mldev.cli.signals import INTERRUPTED, Interruption
from mldev.core import is_compiled
from mldev.errors import MLDevError

COMMANDS = ("demo", "info", "run", "trace", "compare", "test", "load", "plan", "profile")

_ERROR = 2  # 1 is a verdict, such as "differs".


def main() -> NoReturn:
    """Run the command line and exit."""
    # Python has None for a stream that the shell closed, as with `>&-`.
    sys.stdout = sys.stdout or open(os.devnull, "w")  # noqa: SIM115
    sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: SIM115
    interruption = Interruption()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may not fit the locale.
    try:
        status = invoke(sys.argv[1:])
    except KeyboardInterrupt:
        status = INTERRUPTED
    except Exception:
        traceback.print_exc()
        status = _ERROR
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    except OSError:
        os._exit(status)  # An orderly exit would try the closed pipe again, and say so.
    if status == INTERRUPTED:
        interruption.exit()
    sys.exit(status)


def invoke(arguments: Sequence[str]) -> int:
    """Run one command line in this process, and return its exit status."""
    arguments = list(arguments) or ["--help"]
    # Scripts written for dpdk-test-mldev expect 1 for a bad option.
    bad_input = 1 if arguments[0] == "test" else _ERROR
    try:
        with contextlib.redirect_stdout(sys.stdout):  # A command may move it; see `claim`.
            status = _run(arguments)
        sys.stdout.flush()
        return status
    except typer.TyperException as error:
        message, status = error.format_message(), bad_input
    except MLDevError as error:
        message, status = str(error), bad_input
    except BrokenPipeError:
        message, status = "broken pipe: the reader of the output has gone", _ERROR
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        status = _ERROR
    except MemoryError as error:
        message, status = f"out of memory. {error}", _ERROR
    with contextlib.suppress(OSError):
        print_error(message)
    return status


def _run(arguments: list[str]) -> int:
    command, *options = arguments
    if command == "test":
        from mldev.cli.test import without_eal_options

        options = without_eal_options(options)
    try:
        status = _application(command)(
            [command, *options], prog_name="mldev", standalone_mode=False
        )
    except SystemExit as error:
        # Typer and rich both answer a closed pipe by exiting with 1.
        if isinstance(error.__context__, BrokenPipeError):
            raise error.__context__ from None
        raise
    return status if isinstance(status, int) else 0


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
        print(f"mldev {mldev.__version__} ({'compiled' if is_compiled() else 'not compiled'})")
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
