"""How far one tensor is from another. Every array here counts samples on a leading axis."""

import attrs
import numpy as np

from mldev.conversions import quantize, scales_of
from mldev.errors import ValidationError
from mldev.tensor import Array, TensorInfo

# Half a unit in the sixth digit of "%g", and the cast to float32 before it.
_TEXT_PRECISION = 5.1e-6
_LARGEST_EXACT_IN_TEXT = 999_999


@attrs.frozen(kw_only=True)
class Difference:
    """`count` of `total` elements differ, by at most `largest`: steps, for an integer tensor.

    `first` is the index of the first of them, with samples joined on axis 0.
    """

    count: int
    total: int
    largest: float
    first: tuple[int, ...]
    expected: float
    actual: float


def stored_values(name: str, values: Array, info: TensorInfo, dequantized: bool) -> Array:
    """A dump's values as the tensor stores them, though perhaps in a wider type."""
    if values.dtype.kind not in "biuf":
        raise ValidationError(f"{name}: expected numbers, got {values.dtype}")
    if values.dtype.kind == "f" and info.dtype.kind in "iu":
        if dequantized and info.is_quantized:
            return quantize(values, info.dtype, scales_of(info), info.zero_point)
        with np.errstate(invalid="ignore"):
            has_fractions = np.any(np.abs(values - np.trunc(values)) > 0)
        if has_fractions:
            raise ValidationError(
                f"{name}: expected the stored {info.dtype} values, got fractions; "
                "if the dump holds real values, pass --dequantized"
            )
    return values


def restore_digits(text_values: Array, exact: Array) -> Array:
    """Where text is `exact` to the digits that it has, take `exact` for it."""
    with np.errstate(all="ignore"):
        sizes = np.abs(exact, dtype=np.float64)
        close = np.abs(text_values - exact) <= _TEXT_PRECISION * sizes
    close &= np.isfinite(sizes)
    if exact.dtype.kind != "f":
        close &= (sizes > _LARGEST_EXACT_IN_TEXT) | (text_values == exact)
    return exact if close.all() else np.where(close, exact, text_values)


def as_type(values: Array, dtype: np.dtype[np.generic]) -> Array:
    """`values` as a kernel's input. What an integer type cannot hold saturates."""
    if values.dtype == dtype:
        return values
    with np.errstate(all="ignore"):
        if dtype.kind in "iu":
            bounds = np.iinfo(dtype.name)
            values = np.clip(np.nan_to_num(values.astype(np.float64)), bounds.min, bounds.max)
        return values.astype(dtype)


def difference(
    actual: Array,
    expected: Array,
    magnitudes: Array | None = None,
    *,
    steps: int,
    float_tolerance: float,
) -> Difference | None:
    """None if `actual` is within `steps`, or `float_tolerance` of its sample's largest value.

    That value is taken from `magnitudes`, which are by default those of `expected`.
    """
    magnitudes = expected if magnitudes is None else magnitudes
    with np.errstate(all="ignore"):
        differs = (actual != expected) & ~(np.isnan(actual) & np.isnan(expected))
        if not differs.any():
            return None
        sizes = np.abs(np.subtract(actual, expected, dtype=np.float64))
        if expected.dtype.kind == "f":
            within_sample = tuple(range(1, expected.ndim))
            largest = np.abs(magnitudes, dtype=np.float64).max(
                within_sample, keepdims=True, initial=0, where=np.isfinite(magnitudes)
            )
            differs &= ~(sizes <= float_tolerance * largest)
        elif steps:
            differs &= ~(sizes <= steps)
    if not differs.any():
        return None
    at = int(differs.argmax())
    return Difference(
        count=int(np.count_nonzero(differs)),
        total=differs.size,
        largest=float(sizes[differs].max()),
        first=tuple(map(int, np.unravel_index(at, differs.reshape(-1, *differs.shape[2:]).shape))),
        expected=float(expected.flat[at]),
        actual=float(actual.flat[at]),
    )
