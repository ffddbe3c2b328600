"""Validates the form of an op through the model's Input and Output queue descriptors."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import attrs
import numpy as np

from mldev.core.models import Form, Problem
from mldev.core.rules import Rules
from mldev.descriptors.memcopy import BatchRangeError, InputQueueDescriptor, OutputQueueDescriptor
from mldev.device.arrays import ABSENT
from mldev.engines.packing import Packing
from mldev.errors import ErrorCode, ValidationError
from mldev.graph import Graph
from mldev.tensor import Array, TensorInfo

Noted: TypeAlias = tuple[tuple[tuple[int, ...], np.dtype[Any]], ...] | str
"""The shape and type of each of some tensors, or why they are no tensors."""

_Descriptor = TypeVar("_Descriptor", InputQueueDescriptor, OutputQueueDescriptor)


def noted(arrays: Sequence[Array]) -> Noted:
    return tuple([(array.shape, array.dtype) for array in arrays])


class Finding(NamedTuple):
    nb_batches: int
    problem: Problem | None
    shapes: tuple[tuple[int, ...] | None, ...] = ()
    """None stands for an optional input that is left out."""


class Validator:
    def __init__(self, graph: Graph, rules: Rules, *, packed: bool) -> None:
        self._name, self._step = rules.name, graph.batch_step
        batch_range = self._step, rules.min_batches, rules.max_batches, graph.batched
        self._inputs = [InputQueueDescriptor(info, *batch_range) for info in graph.input_infos]
        self._outputs = [OutputQueueDescriptor(info, *batch_range) for info in graph.output_infos]
        self._optional = [
            InputQueueDescriptor(info, 1, 1, 1, batched=False) for info in graph.optional_infos
        ]
        self._unranked = graph.unranked_inputs
        self._packing = Packing(graph.input_infos) if packed else None

    def validate(self, form: Form) -> None:
        inputs, buffers = form.tensors
        nb_batches, problem, shapes = self.check_inputs(inputs)
        if problem is None and buffers is not None:
            problem = self._check_buffers(buffers, nb_batches)
        if problem is not None:
            form.refuse(nb_batches, problem)
        elif len(shapes) > len(self._inputs):  # An optional input would reach other ops too.
            form.approve(nb_batches, shapes, merge_key=None)
        else:
            form.approve(nb_batches, shapes, tuple(shape and shape[1:] for shape in shapes))

    def check_inputs(self, inputs: Noted) -> Finding:
        if isinstance(inputs, str):
            return Finding(0, self._problem(ErrorCode.INVALID_INPUT, inputs))
        tensors, optional = inputs[: len(self._inputs)], inputs[len(self._inputs) :]
        counts, out_of_range = [], None
        try:
            if self._packing is not None:
                shapes = self._packing.shapes(self._packing.count_groups(inputs[0][0][0]))
                dtypes = [descriptor.declared.dtype for descriptor in self._inputs]
                tensors = tuple(zip(shapes, dtypes, strict=True))
            for descriptor, (shape, dtype) in zip(self._optional, optional, strict=False):
                if dtype != ABSENT.dtype:
                    self._count(descriptor, shape, dtype)
            for descriptor, (shape, dtype) in zip(self._inputs, tensors, strict=True):
                try:
                    counts.append(self._count(descriptor, shape, dtype))
                except BatchRangeError as error:
                    out_of_range = self._problem(ErrorCode.BATCH_OUT_OF_RANGE, error)
                    counts.append(shape[0] * self._step // descriptor.declared.shape[0])
            if len(set(counts)) > 1:
                raise ValidationError(f"expected equal batch counts in all inputs, got {counts}")
        except ValidationError as error:
            return Finding(0, self._problem(ErrorCode.INVALID_INPUT, error))
        given = [None if dtype == ABSENT.dtype else shape for shape, dtype in tensors + optional]
        return Finding(min(counts[0], 1 << 62), out_of_range, tuple(given))

    def _count(self, descriptor: InputQueueDescriptor, shape: tuple[int, ...], dtype: Any) -> int:
        if dtype.kind in "SU":
            raise ValidationError(f"expected {descriptor.declared}, got text")
        if descriptor.declared.name in self._unranked:
            descriptor = _of_rank(descriptor, len(shape))
        return descriptor.count_batches(TensorInfo(shape, dtype))

    def _check_buffers(self, buffers: Noted, nb_batches: int) -> Problem | None:
        if isinstance(buffers, str):
            return self._problem(ErrorCode.INVALID_OUTPUT, buffers)
        if self._packing is not None:
            return None  # Its size is checked as it is filled.
        try:
            for descriptor, (shape, dtype) in zip(self._outputs, buffers, strict=True):
                if not descriptor.batched:  # Its shape is checked as it is filled.
                    descriptor = _of_rank(descriptor, len(shape))
                count = descriptor.count_batches(TensorInfo(shape, dtype))
                if count != nb_batches:
                    raise ValidationError(
                        f"output {descriptor.declared.name!r}: expected a buffer for "
                        f"{nb_batches} batches, got one for {count}"
                    )
        except ValidationError as error:
            return self._problem(ErrorCode.INVALID_OUTPUT, error)
        return None

    def _problem(self, code: ErrorCode, why: object) -> Problem:
        return Problem(code, f"model {self._name!r}: {why}")


def _of_rank(descriptor: _Descriptor, rank: int) -> _Descriptor:
    """The descriptor for a tensor of any shape of that rank."""
    declared = TensorInfo([None] * rank, descriptor.declared.dtype, name=descriptor.declared.name)
    return attrs.evolve(descriptor, declared=declared)
