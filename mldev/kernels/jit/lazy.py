"""Imports llvmlite on first use, so that only native models pay for it."""

import functools
from typing import TYPE_CHECKING

from mldev.kernels.forks import no_fork

if TYPE_CHECKING:
    from mldev.kernels.jit.executable import Executable


@functools.cache
def executable_type() -> "type[Executable]":
    with no_fork:
        from mldev.kernels.jit.executable import Executable

    return Executable
