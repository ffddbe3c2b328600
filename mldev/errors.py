"""Every exception that mldev raises, and the codes of failed ops."""

import enum
from errno import EAGAIN, EBUSY, EINVAL, EIO
from typing import Any


class MLDevError(Exception):
    """The base of every mldev exception. `errno` is the number that DPDK would return."""

    errno: int = EIO

    def __init__(self, message: str = "", *, errno: int | None = None) -> None:
        super().__init__(message)
        if errno is not None:
            self.errno = errno


class StateError(MLDevError):
    """The call is not allowed in the present state of the device, model or op."""

    errno = EBUSY


class ValidationError(MLDevError, ValueError):
    """An argument, workload or file breaks a rule."""

    errno = EINVAL


class ModelError(MLDevError):
    """A model cannot be loaded."""

    errno = EINVAL


class QueueFull(MLDevError):
    """`infer(wait=False)` found the model's queue full."""

    errno = EAGAIN


class ErrorCode(enum.Enum):
    """Why an op ended with `OpStatus.ERROR`.

    - `BATCH_OUT_OF_RANGE`: the model does not take that many batches in an op.
    - `INVALID_INPUT`, `INVALID_OUTPUT`: a tensor or a buffer is not what the model declares.
    - `MODEL_NOT_STARTED`: the model was stopped or unloaded at enqueue.
    - `KERNEL_FAILED`: a kernel or a function raised, or its process died.
    - `TIMEOUT`: its time passed, or it was dropped because it would have been late.
    - `FLUSHED`: a stop or a reset came first, or its caller went away.
    - `DEVICE_FAULT`: a `Fail` rule drew it, or a worker crashed.
    """

    BATCH_OUT_OF_RANGE = enum.auto()
    INVALID_INPUT = enum.auto()
    INVALID_OUTPUT = enum.auto()
    MODEL_NOT_STARTED = enum.auto()
    KERNEL_FAILED = enum.auto()
    TIMEOUT = enum.auto()
    FLUSHED = enum.auto()
    DEVICE_FAULT = enum.auto()


class OpError(MLDevError):
    """An op failed. If a kernel raised, `__cause__` is its exception."""

    def __init__(self, code: ErrorCode, message: str, cause: BaseException | None = None) -> None:
        super().__init__(f"{code.name}: {message}")
        self.code = code
        self.message = message
        self.__cause__ = cause

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.code, self.message)
