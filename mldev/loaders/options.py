"""The `backend_options` of each backend."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeVar, get_args

import attrs

from mldev.errors import ModelError
from mldev.loaders.tflite.operator import Rounding

Kernels = Literal["xnnpack", "optimized", "reference"]
_MAX_THREADS = 1024


def _one_of(choices: Any) -> Any:
    def check(options: object, field: "attrs.Attribute[str]", value: object) -> None:
        if value not in get_args(choices):
            expected = " or ".join(map(repr, get_args(choices)))
            raise ModelError(f"backend option {field.name!r}: expected {expected}, got {value!r}")

    return check


def _thread_count(options: object, field: "attrs.Attribute[Any]", value: object) -> None:
    if value is not None and (type(value) is not int or not 1 <= value <= _MAX_THREADS):
        raise ModelError(f"backend option 'threads': expected 1 to {_MAX_THREADS}, got {value!r}")


def _shape_list(options: object, field: "attrs.Attribute[Any]", value: object) -> None:
    def is_shape(shape: object) -> bool:
        return isinstance(shape, list | tuple) and all(type(n) is int and n > 0 for n in shape)

    if value is not None and not (isinstance(value, list | tuple) and all(map(is_shape, value))):
        raise ModelError(f"backend option 'input_shapes': expected a list of shapes, got {value!r}")


def _provider_list(providers: Any) -> list[Any]:
    return list(providers) if isinstance(providers, list | tuple) else [providers]


@attrs.frozen(kw_only=True)
class NativeOptions:
    rounding: Rounding = attrs.field(default="litert", validator=_one_of(Rounding))
    input_shapes: Sequence[Sequence[int]] | None = attrs.field(default=None, validator=_shape_list)


@attrs.frozen(kw_only=True)
class LiteRTOptions:
    kernels: Kernels = attrs.field(default="xnnpack", validator=_one_of(Kernels))
    threads: int | None = attrs.field(default=None, validator=_thread_count)
    input_shapes: Sequence[Sequence[int]] | None = attrs.field(default=None, validator=_shape_list)


@attrs.frozen(kw_only=True)
class OnnxOptions:
    providers: Sequence[Any] = attrs.field(default="CPUExecutionProvider", converter=_provider_list)
    threads: int | None = attrs.field(default=None, validator=_thread_count)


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
    return kind(**(given or {}))
