"""What a device and a model say about themselves."""

import enum
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from mldev.arguments import whole_number
from mldev.conversions import IOType, io_type
from mldev.core.limits import MAX_ENGINES
from mldev.core.rules import Rules
from mldev.errors import ValidationError
from mldev.graph import Graph
from mldev.graph.boundary import joined_shape
from mldev.tensor import TensorInfo


class IOLayout(enum.StrEnum):
    """Whether an op has one buffer for all its tensors, or an array for each."""

    PACKED = "packed"
    SPLIT = "split"


def _limit(highest: int) -> Any:
    return attrs.field(
        default=highest,
        validator=lambda _, field, value: whole_number(field.name, value, 1, highest),
    )


@attrs.frozen(kw_only=True)
class Limits:
    """A device's limits. The defaults are mldev's own; lower them to mimic a card.

    A model takes `wb_size` of the `on_chip_bytes` when it starts, and returns them when it stops.
    """

    max_models: int = _limit(4096)
    max_queue_pairs: int = _limit(1024)
    max_desc: int = _limit(1 << 24)
    max_io: int = _limit(1024)
    max_engines: int = _limit(MAX_ENGINES)
    max_sessions: int = _limit(1 << 20)
    on_chip_bytes: int = _limit(1 << 40)


@attrs.frozen(kw_only=True)
class DeviceInfo(Limits):
    """The fields of `rte_ml_dev_info`. A buffer is one segment, at any address."""

    driver_name: str = "mldev"
    max_segments: int = 1
    align_size: int = 1


def device_info(limits: Limits | Mapping[str, int] | None) -> DeviceInfo:
    names = attrs.fields_dict(Limits)
    if isinstance(limits, Limits):
        return DeviceInfo(**{name: getattr(limits, name) for name in names})
    given: Any = {} if limits is None else limits
    if not isinstance(given, Mapping) or not given.keys() <= names.keys():
        raise ValidationError(
            f"limits: expected Limits or a mapping with some of {', '.join(names)}, got {limits!r}"
        )
    return DeviceInfo(**given)


@attrs.frozen(kw_only=True)
class IOInfo:
    """`rte_ml_io_info`: one input or output, for `min_batches` batches.

    A free axis is None in `shape`, and counts as 1 in `nb_elements` and `size`.
    """

    name: str
    shape: tuple[int, ...]
    type: IOType
    dtype: np.dtype[Any]
    nb_elements: int
    size: int
    scale: float
    zero_point: int

    @property
    def nb_dims(self) -> int:
        """The number of axes."""
        return len(self.shape)


def io_info(declared: TensorInfo, groups: int) -> IOInfo:
    return IOInfo(
        name=declared.name,
        shape=joined_shape(declared.shape, groups),
        type=io_type(declared.dtype),
        dtype=declared.dtype,
        nb_elements=declared.nb_elements * groups,
        size=declared.size * groups,
        scale=declared.scale,
        zero_point=declared.zero_point,
    )


@attrs.frozen(kw_only=True)
class ModelInfo:
    """The fields of `rte_ml_model_info`, and the step between valid batch counts."""

    name: str
    version: str
    model_id: int
    device_id: int
    io_layout: IOLayout
    min_batches: int
    max_batches: int
    batch_step: int
    nb_inputs: int
    input_info: tuple[IOInfo, ...]
    nb_outputs: int
    output_info: tuple[IOInfo, ...]
    wb_size: int
    stateful: bool
    """Its ops must be the steps of a session."""


def model_info(graph: Graph, rules: Rules, **labels: Any) -> ModelInfo:
    groups = rules.min_batches // graph.batch_step
    return ModelInfo(
        name=rules.name,
        min_batches=rules.min_batches,
        max_batches=rules.max_batches,
        batch_step=graph.batch_step,
        nb_inputs=len(graph.input_infos),
        input_info=tuple(io_info(each, groups) for each in graph.input_infos),
        nb_outputs=len(graph.output_infos),
        output_info=tuple(io_info(each, groups) for each in graph.output_infos),
        wb_size=graph.wb_size,
        stateful=rules.stateful,
        **labels,
    )
