"""The geometry of a window that slides along one axis."""

from typing import Literal, NamedTuple, TypeAlias

Padding: TypeAlias = Literal["same", "valid"] | tuple[int, int]
"""TensorFlow's rule, or the cells added before and after."""


class Slide(NamedTuple):
    """`windows` of `taps` cells each, over `size` cells. The first starts `before` the input."""

    size: int
    taps: int
    stride: int
    dilation: int
    before: int
    windows: int

    @classmethod
    def over(cls, size: int, taps: int, stride: int, dilation: int, padding: Padding) -> "Slide":
        span = (taps - 1) * dilation + 1
        if isinstance(padding, tuple):
            before, count = padding[0], (size + sum(padding) - span) // stride + 1
        else:
            count = -(-size // stride) if padding == "same" else (size - span) // stride + 1
            before = max(0, (count - 1) * stride + span - size) // 2
        return cls(size, taps, stride, dilation, before, count)

    def cells(self, count: int) -> int:
        """How many cells `count` windows in a row reach over."""
        return (count - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    @property
    def padded_size(self) -> int:
        return max(self.cells(self.windows), self.before + self.size)

    @property
    def inside(self) -> slice:
        """Where the input lies in the padded axis."""
        return slice(self.before, self.before + self.size)

    @property
    def is_identity(self) -> bool:
        """Whether window `i` is cell `i` and nothing else."""
        return self.taps == 1 and self.windows == self.size == self.padded_size
