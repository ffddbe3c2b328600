"""The options of `batch`, and what each of them means to a device or a model."""

from collections.abc import Callable, Sequence
from typing import Any, TypedDict, cast

from mldev.arguments import whole_number
from mldev.core.limits import MAX_LENGTH
from mldev.device.device import Device
from mldev.device.settings import MAX_BATCHES, LoadOptions, LoadSettings
from mldev.engines.placement import ExecutorOption
from mldev.errors import ValidationError
from mldev.graph.function import is_async
from mldev.timing import Timing

_POWERS_OF_TWO = tuple(1 << power for power in range(MAX_LENGTH.bit_length()))


class BatchOptions(TypedDict, total=False):
    """The keywords of `batch`."""

    max_size: int
    length: Callable[[Any], int] | None
    concurrent: bool
    engines: int
    queue_size: int | None
    name: str | None
    max_wait: float
    buckets: Sequence[int] | None
    max_total_length: int | None
    timing: Timing | None
    pin: Sequence[int] | None
    executor: ExecutorOption


def check(options: BatchOptions) -> None:
    """Refuse a wrong option where the function is defined, and not at its first call."""
    if unknown := options.keys() - BatchOptions.__optional_keys__:
        raise TypeError(f"batch() got unexpected keyword arguments: {sorted(unknown)}")
    length = options.get("length")
    if length is not None and (not callable(length) or is_async(length)):
        raise ValidationError(f"length: expected a plain function of an item, got {length!r}")
    if not isinstance(concurrent := options.get("concurrent", False), bool):
        raise ValidationError(f"concurrent: expected a bool, got {concurrent!r}")
    Device(**device_options(options))
    LoadSettings(**cast(Any, load_options(options)))


def device_options(options: BatchOptions) -> dict[str, Any]:
    return {key: value for key, value in options.items() if key in ("engines", "queue_size")}


def load_options(options: BatchOptions) -> LoadOptions:
    chosen = {key: value for key, value in options.items() if key in LoadOptions.__optional_keys__}
    if "max_size" in options:
        chosen["max_batches"] = whole_number("max_size", options["max_size"], 1, MAX_BATCHES)
    if options.get("length") is not None and options.get("buckets") is None:
        chosen["buckets"] = _POWERS_OF_TWO
    return cast(LoadOptions, chosen | {"merge": True})
