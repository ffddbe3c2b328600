"""What a device tells the `mldev` logger: never an error's message, which may quote an op."""

import logging

from mldev.errors import ErrorCode

STUCK_SECONDS = 1.0

_logger = logging.getLogger("mldev")


def log_failed_op(model: str, code: ErrorCode) -> None:
    _logger.debug("an op of model %r ended %s", model, code.name)


def log_crash(device: str, cause: BaseException | None) -> None:
    _logger.warning("%s has crashed with %s; reset() recovers it", device, type(cause).__name__)


def log_stuck_call(model: str) -> None:
    _logger.warning(
        "a call of model %r is stuck: it has not returned %g s after its last op ended",
        model,
        STUCK_SECONDS,
    )


def log_recursion(model: str) -> None:
    _logger.warning(
        "model %r has called itself, directly or through other models. If it awaits that call, it "
        "needs concurrent=True to end",
        model,
    )


def log_own_wait(model: str) -> None:
    _logger.warning(
        "model %r has asked for its own stop or a later step of its own session. If it awaits "
        "that, it cannot end",
        model,
    )


def log_unmet_rule(model: str) -> None:
    _logger.warning("a fault rule names the model %r, which the device never ran", model)
