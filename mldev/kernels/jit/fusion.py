"""Lets a products kernel do the work of a `Map` that only converts its result.

That is how one layer's output becomes the next one's input, without a pass over memory between.
"""

from collections import Counter
from collections.abc import Collection, Sequence

import attrs

from mldev.kernels.jit.calls import KernelCall, Operand
from mldev.kernels.jit.elementwise import Map
from mldev.kernels.jit.products import Products
from mldev.kernels.jit.view import Axis, Buffer, View, runs


def fused(calls: Sequence[KernelCall], results: Collection[Buffer]) -> list[KernelCall]:
    """Fewer calls that give the same `results`."""
    uses = Counter(operand.view.buffer for call in calls for operand in call.operands)
    writers = {call.target.buffer: call for call in calls}
    kept = dict(zip(calls, calls, strict=True))
    for call in calls:
        between = call.operands[-1].view.buffer
        is_private = between in writers and uses[between] == 2 and between not in results
        if is_private and (joint := _joint(writers[between], call)):
            kept[call] = joint
            del kept[writers[between]]
    return list(kept.values())


def _joint(first: KernelCall, second: KernelCall) -> KernelCall | None:
    """One call for both, if there is one. The second reads the first's result."""
    products, (_, *inputs) = first.kernel, first.operands
    if not (isinstance(products, Products) and _converts(second, first.target)):
        return None
    channels, target = first.target.shape[-1], second.target
    rows = _rows(target, channels)
    # A last block that spills could land on another call's result.
    if rows is None or channels % products.width or inputs[0].axes["batch"]:
        return None
    block = Axis(channels // products.width, products.width * target.itemsize)
    recording = first.recording.then(second.recording)
    return KernelCall(
        attrs.evolve(products, formula=recording.formula),
        [Operand(target, {"batch": [], "row": rows, "block": [block]}), *inputs],
        first.per_sample,
        recording,
    )


def _converts(call: KernelCall, result: View) -> bool:
    """Whether it gives each element of `result` another type, in order, with no other operand."""
    if not isinstance(call.kernel, Map) or len(call.operands) != 2 or call.tables:
        return False
    source = call.operands[1].view
    return source.is_whole and source.dtype == result.dtype != call.target.dtype


def _rows(view: View, length: int) -> list[Axis] | None:
    """The axes that walk the view in packed rows of that length, if it has such rows."""
    *lines, run = runs(view.axes) or [Axis(1, 0)]
    if run.stride != view.itemsize or run.length % length:
        return None
    return [*lines, Axis(run.length // length, length * view.itemsize)]
