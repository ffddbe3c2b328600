"""The rules for windows that slide over (batch, height, width, channels) images."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import attrs
import numpy as np

from mldev.descriptors.weighted import LayerQueueDescriptor
from mldev.kernels.window import Padding, Slide
from mldev.tensor import TensorInfo

Pair: TypeAlias = tuple[int, int]
"""Down, then across."""


def as_tuples(value: Any) -> Any:
    """With Python's own integers. Anything malformed is left for `validate` to name."""
    if isinstance(value, np.ndarray | np.integer):
        value = value.tolist()
    is_listed = isinstance(value, Sequence) and not isinstance(value, str | bytes)
    return tuple(map(as_tuples, value)) if is_listed else value


def as_pair(value: Any) -> Any:
    """One number serves both axes."""
    value = as_tuples(value)
    return (value, value) if isinstance(value, int) else value


def _is_whole_pair(value: object, least: int) -> bool:
    match value:
        case [int(first), int(second)]:
            return first >= least and second >= least
    return False


@attrs.frozen(kw_only=True, eq=False, slots=False)
class WindowQueueDescriptor(LayerQueueDescriptor):
    """`padding` is "same", "valid" or `((top, bottom), (left, right))`."""

    stride: Pair = attrs.field(default=(1, 1), converter=as_pair)
    padding: Literal["same", "valid"] | tuple[Pair, Pair] = attrs.field(
        default="valid", converter=as_tuples
    )

    def validate_pair(self, name: str, pair: object) -> None:
        if not _is_whole_pair(pair, 1):
            self.refuse(f"{name}: expected two whole numbers above 0, got {pair!r}")

    def paddings(self) -> tuple[Padding, Padding]:
        match self.padding:
            case [down, across] if _is_whole_pair(down, 0) and _is_whole_pair(across, 0):
                return down, across
        if self.padding not in ("same", "valid"):
            self.refuse(
                "padding: expected 'same', 'valid' or ((top, bottom), (left, right)), "
                f"got {self.padding!r}"
            )
        return self.padding, self.padding

    def slides(
        self, image: TensorInfo, window: Sequence[int], dilation: Pair = (1, 1)
    ) -> tuple[Slide, Slide]:
        """The windows down and across `image`. Refuses parameters that give none."""
        self.validate_num_dimensions(image, 4, "input")
        for name, pair in ("stride", self.stride), ("window", window), ("dilation", dilation):
            self.validate_pair(name, pair)
        sizes = image.shape[1:3]
        down, across = map(Slide.over, sizes, window, self.stride, dilation, self.paddings())
        if down.windows < 1 or across.windows < 1:
            self.refuse(f"a {tuple(window)} window does not fit an input of shape {image.shape}")
        return down, across
