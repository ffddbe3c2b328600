"""Validates the form of an op through the model's Input and Output queue descriptors."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mldev.core.models import Form, Problem
from mldev.core.rules import Rules
from mldev.descriptors.memcopy import BatchRangeError, InputQueueDescriptor, OutputQueueDescriptor
from mldev.engines.packing import Packing
from mldev.errors import ErrorCode, ValidationError
from mldev.graph import Graph
from mldev.tensor import Array, TensorInfo

Noted: TypeAlias = tuple[tuple[tuple[int, ...], np.dtype[Any]], ...] | str
"""The shape and type of each of some tensors, or why they are no tensors."""


def noted(arrays: Sequence[Array]) -> Noted:
    return tuple([(array.shape, array.dtype) for array in arrays])


class Finding(NamedTuple):
    nb_batches: int
    problem: Problem | None
    shapes: tuple[tuple[int, ...], ...] = ()


class Validator:
    def __init__(self, graph: Graph, rules: Rules, *, packed: bool) -> None:
        self._name, self._step = rules.name, graph.batch_step
        batch_range = self._step, rules.min_batches, rules.max_batches
        self._inputs = [InputQueueDescriptor(info, *batch_range) for info in graph.input_infos]
        self._outputs = [OutputQueueDescriptor(info, *batch_range) for info in graph.output_infos]
        self._packing = Packing(graph.input_infos) if packed else None

    def validate(self, form: Form) -> None:
        inputs, buffers = form.tensors
        nb_batches, problem, shapes = self.check_inputs(inputs)
        if problem is None and buffers is not None:
            problem = self._check_buffers(buffers, nb_batches)
        if problem is None:
            form.approve(nb_batches, shapes, merge_key=tuple(shape[1:] for shape in shapes))
        else:
            form.refuse(nb_batches, problem)

    def check_inputs(self, inputs: Noted) -> Finding:
        if isinstance(inputs, str):
            return Finding(0, self._problem(ErrorCode.INVALID_INPUT, inputs))
        shapes, dtypes = [shape for shape, _ in inputs], [dtype for _, dtype in inputs]
        counts, out_of_range = [], None
        try:
            if self._packing is not None:
                shapes = self._packing.shapes(self._packing.count_groups(shapes[0][0]))
                dtypes = [descriptor.declared.dtype for descriptor in self._inputs]
            for descriptor, shape, dtype in zip(self._inputs, shapes, dtypes, strict=True):
                if dtype.kind in "SU":
                    raise ValidationError(f"expected {descriptor.declared}, got text")
                try:
                    counts.append(descriptor.count_batches(TensorInfo(shape, dtype)))
                except BatchRangeError as error:
                    out_of_range = self._problem(ErrorCode.BATCH_OUT_OF_RANGE, error)
                    counts.append(shape[0] * self._step // descriptor.declared.shape[0])
            if len(set(counts)) > 1:
                raise ValidationError(f"expected equal batch counts in all inputs, got {counts}")
        except ValidationError as error:
            return Finding(0, self._problem(ErrorCode.INVALID_INPUT, error))
        return Finding(min(counts[0], 1 << 62), out_of_range, tuple(shapes))

    def _check_buffers(self, buffers: Noted, nb_batches: int) -> Problem | None:
        if isinstance(buffers, str):
            return self._problem(ErrorCode.INVALID_OUTPUT, buffers)
        if self._packing is not None:
            return None  # Its size is checked as it is filled.
        try:
            for descriptor, (shape, dtype) in zip(self._outputs, buffers, strict=True):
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
