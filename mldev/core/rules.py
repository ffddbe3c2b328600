"""The settings by which a model's ops are scheduled. Times are nanoseconds."""

import attrs

from mldev.timing.base import BoundTiming


@attrs.frozen(kw_only=True)
class Rules:
    name: str
    min_batches: int = 1
    max_batches: int = 1
    merge: bool = True
    max_wait: int = 0
    buckets: tuple[int, ...] = ()
    max_total_length: int | None = None
    pin: tuple[int, ...] = ()
    timing: BoundTiming | None = None
    transfer_in: BoundTiming | None = None
    transfer_out: BoundTiming | None = None
    stateful: bool = False
    revocable: bool = True
    """A step that fails leaves its session's state as it was."""
    exclusive: bool = False
    """Only one of its runs can be computed at a time."""
    chains: bool = False
    """Ops that cannot merge take steady times, so an engine may take several, to run in turn."""
    generation: int = 0
    """It rises with each new version that does not call the same function as the last."""
