"""The ranges of the core's numbers, all of which fit 64 bits."""

from mldev.arguments import whole_number

NEVER = 1 << 62
"""A time in nanoseconds, 146 years on, at which nothing happens."""

MAX_PRIORITY = 100
MAX_LENGTH = 1 << 31
MAX_BUCKETS = 1024
MAX_ENGINES = 1024

MAX_CATCH_UP = 50_000_000
"""How many nanoseconds modelled time may trail a driver that comes late."""


def as_priority(priority: object) -> int:
    return whole_number("priority", priority, -MAX_PRIORITY, MAX_PRIORITY)
