"""What the readers of objects hand to a look, besides members."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

Undo: TypeAlias = list[Callable[[], object]]
"""Steps that take back what merely reading an object does to it."""


class Equal(NamedTuple):
    """A member that nothing can change. It is compared, and not looked into."""

    value: object
