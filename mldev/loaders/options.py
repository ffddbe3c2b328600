"""The `backend_options` of each backend."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeVar, get_args

import attrs

from mldev.arguments import one_of, whole_number
from mldev.errors import ModelError, ValidationError
from mldev.loaders.tflite.operator import Rounding

Kernels = Literal["xnnpack", "optimized", "reference"]
_MAX_THREADS = 1024


def _one_of(choices: Any) -> Any:
    return lambda _, field, value: one_of(repr(field.name), value, get_args(choices))


def _threads(value: object) -> int | None:
    return None if value is None else whole_number("'threads'", value, 1, _MAX_THREADS)


def _shapes(value: Any) -> list[list[int]] | None:
    if value is None:
        return None
    if not isinstance(value, list | tuple) or not all(isinstance(s, list | tuple) for s in value):
        raise ValidationError(f"'input_shapes': expected a list of shapes, got {value!r}")
    return [[whole_number("'input_shapes'", size) for size in shape] for shape in value]


def _provider_list(providers: Any) -> list[Any]:
    return list(providers) if isinstance(providers, list | tuple) else [providers]


@attrs.frozen(kw_only=True)
class NativeOptions:
    rounding: Rounding = attrs.field(default="litert", validator=_one_of(Rounding))
    input_shapes: Sequence[Sequence[int]] | None = attrs.field(default=None, converter=_shapes)


@attrs.frozen(kw_only=True)
class LiteRTOptions:
    kernels: Kernels = attrs.field(default="xnnpack", validator=_one_of(Kernels))
    threads: int | None = attrs.field(default=None, converter=_threads)
    input_shapes: Sequence[Sequence[int]] | None = attrs.field(default=None, converter=_shapes)


@attrs.frozen(kw_only=True)
class OnnxOptions:
    providers: Sequence[Any] = attrs.field(default="CPUExecutionProvider", converter=_provider_list)
    threads: int | None = attrs.field(default=None, converter=_threads)


_Options = TypeVar("_Options", NativeOptions, LiteRTOptions, OnnxOptions)


def parse_options(kind: type[_Options], given: Mapping[str, Any] | None) -> _Options:
    if not isinstance(given, Mapping | None):
        raise ModelError(f"backend_options: expected a dict, got {given!r}")
    known = attrs.fields_dict(kind)
    if unknown := [key for key in given or () if key not in known]:
        raise ModelError(
            f"unknown backend option {', '.join(map(repr, unknown))}; "
            f"this backend takes {', '.join(map(repr, known))}"
        )
    try:
        return kind(**(given or {}))
    except ValidationError as error:
        raise ModelError(f"backend option {error}") from None
