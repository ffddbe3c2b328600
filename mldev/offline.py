"""Run a model over files of any number of samples, in bounded memory."""

import time
from collections.abc import Callable
from pathlib import Path

import attrs
import numpy as np

from mldev.conversions import dequantize, scales_of
from mldev.core.op import Op
from mldev.device.device import Device
from mldev.files.arrays import growing_arrays
from mldev.graph import Graph
from mldev.samples import Samples, split_samples
from mldev.tensor import Array, TensorInfo

# Each op carries many samples, so that the cost per op does not show on small models.
_BYTES_PER_OP = 1 << 20
_MOST_GROUPS_PER_OP = 1024
_OPS_PER_ENGINE = 3


@attrs.frozen(kw_only=True)
class RunSummary:
    """What `run_samples` did. `outputs` describes the arrays of the file."""

    samples: int
    seconds: float
    outputs: tuple[TensorInfo, ...]


async def run_samples(
    graph: Graph,
    samples: Samples,
    output: Path,
    *,
    dequantize_outputs: bool = False,
    engines: int = 1,
    advance: Callable[[int], object] = lambda count: None,
) -> RunSummary:
    """Write the results to a .npy or .npz file, telling `advance` of each stretch of samples.

    For a graph with state, the samples are the steps of one session.
    """
    groups = _groups_per_op(graph, samples)
    step = graph.batch_step
    with growing_arrays(output, [info.name for info in graph.output_infos]) as results:
        async with Device(engines=engines, queue_size=engines * _OPS_PER_ENGINE) as device:
            model = await device.deploy(graph, max_batches=groups * step)
            target = model if graph.state is None else model.session()
            started = time.perf_counter()
            pieces = samples.read(groups)
            each = pieces if graph.batched else (split_samples(graph, one)[0] for one in pieces)
            ops = (Op(target, *inputs) for inputs in each)
            async for op in device.queue_pairs[0].map(ops):
                for result, info, rows in zip(results, graph.output_infos, op.outputs, strict=True):
                    if dequantize_outputs and info.is_quantized:
                        rows = dequantize(rows, scales_of(info), info.zero_point)
                    if samples.stacked:
                        rows = _stacked(rows, op.nb_batches // step)
                    result.extend(np.atleast_1d(rows))
                advance(op.nb_batches)
            seconds = time.perf_counter() - started
    return RunSummary(
        samples=samples.groups * step,
        seconds=seconds,
        outputs=tuple(TensorInfo(array.shape, array.dtype, name=array.name) for array in results),
    )


def _stacked(rows: Array, groups: int) -> Array:
    return rows[np.newaxis] if groups == 1 else rows.reshape(groups, -1, *rows.shape[1:])


def _groups_per_op(graph: Graph, samples: Samples) -> int:
    if graph.state is not None or not graph.independent_rows:
        return 1  # An op is one step, or its rows would affect each other.
    size = samples.group_size + sum(info.size for info in graph.output_infos)
    return max(1, min(_BYTES_PER_OP // size, _MOST_GROUPS_PER_OP))
