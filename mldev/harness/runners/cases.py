"""What real ops carry, and what they must bring back."""

import inspect
from collections.abc import Sequence

import attrs
import numpy as np

from mldev.errors import ValidationError
from mldev.harness.runners.models import LoadedModel
from mldev.harness.runners.samples import as_op, sample_inputs
from mldev.tensor import Array

# A prime, so that ops in the same place of successive runs rarely carry the same input.
_MOST_CASES = 13
_CASE_BYTES = 64 << 20
# Merging may reorder a float sum. This share of the largest value is well above what that does.
_FLOAT_TOLERANCE = 1e-3


@attrs.frozen
class Case:
    """An op's inputs, and the outputs of running them alone, if outputs are checked."""

    inputs: tuple[Array, ...]
    expected: Sequence[Array] | None


async def make_cases(model: LoadedModel, batches: int) -> list[Case]:
    graph = model.graph
    groups = batches // graph.batch_step
    size = groups * sum(info.size for info in graph.input_infos + graph.output_infos)
    count = max(2, min(_MOST_CASES, _CASE_BYTES // max(size, 1)))
    columns = sample_inputs(graph, model.spec.inputs, count * groups)
    for column in columns:
        column.flags.writeable = False
    cases = []
    for share in zip(*(np.split(column, count) for column in columns), strict=True):
        inputs, expected = as_op(graph, share), None
        if model.spec.check_outputs and model.spec.source is not None:
            try:
                result = graph.run(inputs, groups)
                expected = await result if inspect.isawaitable(result) else result
            except Exception as error:
                raise ValidationError(f"inputs: a solo run raised {error!r}") from error
        cases.append(Case(inputs, expected))
    return cases


def agrees(actual: Array, expected: Array) -> bool:
    if actual.shape != expected.shape:
        return False
    if actual.dtype.hasobject:
        return all(map(np.array_equal, actual.flat, expected.flat))
    if actual.tobytes() == expected.tobytes():
        return True
    if actual.dtype.kind in "biu":
        return False
    with np.errstate(all="ignore"):
        got, wanted = actual.astype(np.complex128), expected.astype(np.complex128)
        largest = np.abs(wanted).max(initial=0, where=np.isfinite(wanted))
        # One step of a 16-bit or 8-bit float is larger than the tolerance.
        share = _FLOAT_TOLERANCE if actual.itemsize >= 4 else 2.0 ** (3 - 5 * actual.itemsize)
        return np.allclose(got, wanted, rtol=0, atol=share * largest, equal_nan=True)
