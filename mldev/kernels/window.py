"""The geometry of a window that slides along one axis."""

from typing import Literal, NamedTuple, TypeAlias

from mldev.kernels.jit.view import Axis, View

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
    def margins(self) -> tuple[int, int]:
        """The cells of padding before and after the input."""
        return self.before, self.padded_size - self.before - self.size

    @property
    def inside(self) -> slice:
        """Where the input lies in the padded axis."""
        return slice(self.before, self.before + self.size)


def windows(frame: View, down: Slide, across: Slide) -> View:
    """The padded images (batch, y, x, c) as (batch, window down, across, tap down, across, c)."""
    batch, rows, columns, channels = frame.axes
    pairs = (down, rows.stride), (across, columns.stride)
    starts = [Axis(slide.windows, slide.stride * step) for slide, step in pairs]
    taps = [Axis(slide.taps, slide.dilation * step) for slide, step in pairs]
    return frame.with_axes([batch, *starts, *taps, channels])
