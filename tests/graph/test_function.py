import asyncio
import functools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mldev.descriptors import PreCompiledQueueDescriptor
from mldev.errors import ErrorCode, OpError, ValidationError
from mldev.graph import Graph
from mldev.tensor import TensorInfo

PAIR = TensorInfo((1, 2))
TEXT = TensorInfo((1,), object)
SAMPLES = np.arange(6, dtype=np.float32).reshape(3, 2)


def test_describes_itself():
    graph = Graph.from_function(np.negative, [TensorInfo((None, 2))], [TensorInfo(())])
    assert (graph.name, graph.execution, graph.wb_size) == ("negative", "thread", 0)
    assert not graph.independent_rows
    assert [info.shape for info in graph.input_infos + graph.output_infos] == [(1, 2), (1,)]
    assert isinstance(graph.workloads[0].descriptor, PreCompiledQueueDescriptor)
    assert Graph.from_function(abs, [PAIR], [PAIR], blocking=False).execution == "inline"
    with pytest.raises(ValidationError, match="only a native model"):
        graph.trace([SAMPLES], 3)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: (x,), lambda x: [x], list])
def test_the_result_is_copied_however_it_is_wrapped(wrap):
    graph = Graph.from_function(wrap, [PAIR], [PAIR])
    for groups in (1, 3):
        (output,) = graph.run([SAMPLES[:groups]], groups)
        np.testing.assert_array_equal(output, SAMPLES[:groups], strict=True)
        assert not np.shares_memory(output, SAMPLES)


def test_several_outputs_with_a_free_axis():
    outputs = [TensorInfo((1, None)), TensorInfo((2,))]
    graph = Graph.from_function(lambda x: (np.tile(x, 4), x.ravel()), [PAIR], outputs)
    assert [output.shape for output in graph.run([SAMPLES], 3)] == [(3, 8), (6,)]


def test_items_of_a_list_pass_by_reference():
    items = [["a", "b"], ["c", "d"]]
    (output,) = Graph.from_function(lambda _: items, [TEXT], [TEXT]).run([np.empty(2, object)], 2)
    assert output.shape == (2,)
    assert output[1] is items[1]
    table = Graph.from_function(lambda _: items, [TEXT], [TensorInfo((1, 2), object)])
    assert table.run([np.empty(2, object)], 2)[0][1, 0] is items[1][0]


async def negate(x, factor=-1):
    await asyncio.sleep(0)
    return x * factor


@pytest.mark.parametrize(
    ("function", "outputs", "message"),
    [
        (lambda x: x[:2], [PAIR], r"expected float32 \(3, 2\), got float32 \(2, 2\)"),
        (lambda x: x.astype(float), [PAIR], "got float64"),
        (lambda x: x.sum(), [TensorInfo((1,))], r"got float32 \(\)"),
        (lambda x: None, [PAIR], "got None"),
        (lambda x: [[1], [1, 2], []], [PAIR], "inhomogeneous"),
        (lambda x: (x, x), [PAIR], "expected 1 output"),
        (lambda x: x[:2], [PAIR, PAIR], "expected 2 output"),
        (lambda x: "abc", [TEXT], "got str"),
        (lambda x: negate(x), [PAIR], "coroutine"),
    ],
)
def test_a_wrong_result_is_refused(function, outputs, message):
    with pytest.raises(OpError, match=message) as caught:
        Graph.from_function(function, [PAIR], outputs).run([SAMPLES], 3)
    assert caught.value.code is ErrorCode.INVALID_OUTPUT


class AsyncCallable:
    async def __call__(self, x):
        return await negate(x)


@pytest.mark.parametrize("function", [negate, functools.partial(negate), AsyncCallable()])
async def test_async_functions_are_awaited(function):
    graph = Graph.from_function(function, [PAIR], [PAIR])
    assert graph.execution == "async"
    np.testing.assert_array_equal((await graph.run([SAMPLES], 3))[0], -SAMPLES)


@pytest.mark.parametrize(("concurrent", "order"), [(False, "()()"), (True, "(())")])
async def test_async_calls_overlap_only_if_allowed(concurrent, order):
    events = []

    async def function(x):
        events.append("(")
        await asyncio.sleep(0)
        events.append(")")
        return x

    graph = Graph.from_function(function, [PAIR], [PAIR], concurrent=concurrent)
    await asyncio.gather(graph.run([SAMPLES], 3), graph.run([SAMPLES], 3))
    assert "".join(events) == order


def test_threads_do_not_meet_in_a_functions_buffer():
    buffer = np.empty((1, 2), np.float32)

    def function(x):
        buffer[:] = x
        time.sleep(0.005)
        return buffer

    graph = Graph.from_function(function, [PAIR], [PAIR])
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda row: graph.run([row[np.newaxis]], 1)[0], SAMPLES))
    np.testing.assert_array_equal(np.concatenate(results), SAMPLES)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((3, [PAIR], [PAIR]), "expected a function"),
        ((abs, [(1, 2)], [PAIR]), "inputs: expected a list of TensorInfo"),
        ((abs, [], [PAIR]), "at least one input"),
        ((abs, [PAIR], [TensorInfo((0, 2))]), "holds no batch"),
    ],
)
def test_bad_declarations(arguments, message):
    with pytest.raises(ValidationError, match=message):
        Graph.from_function(*arguments)
