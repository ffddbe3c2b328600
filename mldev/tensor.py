"""The static description of a tensor."""

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from mldev.errors import ValidationError

Array: TypeAlias = NDArray[Any]

MAX_RANK = 16

_ML_DTYPES = {"bfloat16": "bfloat16", "float8": "float8_e4m3fn", "float8_e4m3fn": "float8_e4m3fn"}


def as_dtype(spec: DTypeLike) -> np.dtype[Any]:
    """Resolve a NumPy type, or "bfloat16" or "float8" (E4M3)."""
    if isinstance(spec, str) and spec in _ML_DTYPES:
        import ml_dtypes  # It can take 0.4 s, so only its users pay.

        spec = getattr(ml_dtypes, _ML_DTYPES[spec])
    try:
        dtype: np.dtype[Any] = np.dtype(spec)
    except (TypeError, ValueError) as error:
        raise ValidationError(f"dtype: {spec!r} is not a data type") from error
    if dtype.kind in "SU":
        raise ValidationError(f"dtype: declare text as object, not {dtype}")
    return dtype


@functools.lru_cache(64)  # NumPy spells it out anew each time.
def type_name(dtype: np.dtype[Any]) -> str:
    return dtype.name


def _as_shape(shape: Iterable[int | None]) -> tuple[int, ...]:
    try:
        dims: tuple[Any, ...] = tuple(None if dim is None else operator.index(dim) for dim in shape)
    except TypeError as error:
        raise ValidationError(f"shape: expected whole numbers or None, got {shape!r}") from error
    if len(dims) > MAX_RANK:
        raise ValidationError(f"shape: rank {len(dims)} is above the limit of {MAX_RANK}")
    if min(filter(None, dims), default=0) < 0:
        raise ValidationError(f"shape: {dims} has a negative size; write None for a free axis")
    return dims


def _as_scales(scale: float | Iterable[float] | None) -> tuple[float, ...]:
    try:
        with np.errstate(over="ignore"):
            array = np.array(() if scale is None else scale, np.float32)
    except (TypeError, ValueError) as error:
        raise ValidationError(f"scale: expected a number or numbers, got {scale!r}") from error
    scales = tuple(array.ravel().tolist())
    # One channel of all-zero weights may have scale 0; a whole tensor may not.
    if not math.isfinite(sum(scales)) or min(scales, default=0) < 0 or scales == (0,):
        raise ValidationError(f"scale: expected finite values above 0, got {scale!r}")
    return scales


def _as_zero_points(zero_point: Any, dtype: np.dtype[Any], nb_scales: int) -> tuple[int, ...]:
    """One zero point, or else one for each scale if they differ."""
    is_one = not isinstance(zero_point, list | tuple | np.ndarray)
    values = [zero_point] if is_one else np.asarray(zero_point).ravel().tolist()
    if len(values) not in (1, nb_scales or 1):
        raise ValidationError(f"zero_point: expected one, or one for each scale, got {len(values)}")
    for value in values:
        if not isinstance(value, int | np.integer):
            raise ValidationError(f"zero_point: expected a whole number, got {value!r}")
    lowest, highest = min(values), max(values)
    for value in {lowest, highest} - {0} if dtype.kind in "iu" else ():
        if not (limits := np.iinfo(dtype)).min <= value <= limits.max:
            raise ValidationError(f"zero_point: {value} is outside {dtype}'s range")
    return tuple(map(int, values if lowest < highest else values[:1]))


@attrs.frozen(init=False)
class TensorInfo:
    """A tensor's shape, type and quantization: `real = scale * (stored - zero_point)`.

    Scales are held as float32 values, as model files hold them. Several scales need
    `quantized_dimension`, the axis that they run along, and may have a zero point each. Only the
    inputs and outputs of function and ONNX models may have `None`, a free size, in `shape`. Names
    take no part in equality.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    scales: tuple[float, ...]
    zero_point: int
    quantized_dimension: int | None
    name: str = attrs.field(eq=False)
    zero_points: tuple[int, ...] = attrs.field(repr=False)
    """Just `zero_point`, unless the channels' differ. That is then the first."""

    def __init__(
        self,
        shape: Iterable[int | None],
        dtype: DTypeLike = "float32",
        scale: float | Iterable[float] | None = None,
        zero_point: int | Sequence[int] = 0,
        *,
        quantized_dimension: int | None = None,
        name: str = "",
    ) -> None:
        dims, resolved, scales = _as_shape(shape), as_dtype(dtype), _as_scales(scale)
        zero_points = _as_zero_points(zero_point, resolved, len(scales))
        axis = quantized_dimension if len(scales) > 1 else None
        if len(scales) > 1 and (
            axis is None or not 0 <= axis < len(dims) or dims[axis] != len(scales)
        ):
            raise ValidationError(
                f"quantized_dimension: {len(scales)} scales need an axis of that size, "
                f"got axis {axis} of {dims}"
            )
        self.__attrs_init__(dims, resolved, scales, zero_points[0], axis, name, zero_points)

    @property
    def scale(self) -> float:
        """The first scale, or 1.0 if there is none."""
        return self.scales[0] if self.scales else 1.0

    @property
    def is_quantized(self) -> bool:
        """Whether it has a scale and an integer type."""
        return bool(self.scales) and self.dtype.kind in "iu"

    @property
    def is_static(self) -> bool:
        """Whether no axis is free."""
        return None not in self.shape

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def nb_elements(self) -> int:
        """The element count, in which a free axis counts as 1."""
        return 0 if 0 in self.shape else math.prod(filter(None, self.shape))

    @property
    def size(self) -> int:
        """Bytes, unpadded."""
        return self.nb_elements * self.dtype.itemsize

    def per_channel(self, values: ArrayLike) -> Array:
        """One value, or one for each scale, shaped to broadcast against the tensor's last axes."""
        axis = self.quantized_dimension
        return np.reshape(values, () if axis is None else (-1, *[1] * (self.rank - 1 - axis)))

    def replace(self, **changes: Any) -> "TensorInfo":
        """A copy with some of the constructor's arguments changed."""
        if len(self.scales) <= 1 and changes.keys() <= {"shape", "name"}:
            # A load makes many such copies, and their quantization needs no second check.
            shape, copy = _as_shape(changes.get("shape", self.shape)), object.__new__(TensorInfo)
            kept = self.dtype, self.scales, self.zero_point, self.quantized_dimension
            copy.__attrs_init__(shape, *kept, changes.get("name", self.name), self.zero_points)
            return copy
        fields: dict[str, Any] = {
            "shape": self.shape,
            "dtype": self.dtype,
            "scale": self.scales,
            "zero_point": self.zero_point if "scale" in changes else self.zero_points,
            "quantized_dimension": self.quantized_dimension,
            "name": self.name,
        }
        return TensorInfo(**(fields | changes))

    def __str__(self) -> str:
        return f"{self.dtype} {self.shape}"
