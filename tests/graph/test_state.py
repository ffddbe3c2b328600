import asyncio
import multiprocessing
import threading

import cloudpickle
import numpy as np
import pytest

from mldev import GraphBuilder
from mldev.descriptors import AdditionQueueDescriptor
from mldev.errors import ModelError, OpError
from mldev.graph import Graph
from mldev.loaders import load_graph
from mldev.tensor import TensorInfo

X, TOTAL = TensorInfo((None, 2), name="x"), TensorInfo((None, 2), name="total")
Y, NEXT = TensorInfo((None, 2), name="y"), TensorInfo((None, 2), name="next")
FRAMES = np.arange(12, dtype=np.float32).reshape(6, 2)
MAPPING = {"total": "next"}


def accumulate(total, x):
    return total + x, total + x


async def accumulate_later(total, x):
    await asyncio.sleep(0)
    return accumulate(total, x)


def function(call=accumulate):
    return Graph.from_function(call, [TOTAL, X], [NEXT, Y])


def built():
    builder, row = GraphBuilder(), TensorInfo((1, 2))
    total, x = builder.input(row, "total"), builder.input(row, "x")
    add = AdditionQueueDescriptor()
    sums = [builder.add(add, total, x, outputs=[row.replace(name=n)])[0] for n in ("next", "y")]
    return builder.build(*sums)


@pytest.mark.parametrize("make", [function, built, lambda: function(accumulate_later)])
@pytest.mark.parametrize(
    "copy", [lambda one: one, lambda one: cloudpickle.loads(cloudpickle.dumps(one))]
)
@pytest.mark.parametrize("nb_ops", [1, 3, 6])
async def test_each_op_of_a_run_has_its_own_state(make, copy, nb_ops):
    graph = copy(load_graph(make(), state=MAPPING))
    assert [info.name for info in graph.input_infos + graph.output_infos] == ["x", "y"]
    assert graph.state.revocable

    async def step(states):
        result = graph.state.step([FRAMES], 6, states)
        return await result if graph.execution == "async" else result

    _, first = await step([None] * nb_ops)
    assert all(state[0].base is None for state in first)
    for _ in range(2):  # The given states are left as they were.
        (y,), _ = await step([None, *copy(first)[1:]] if nb_ops > 1 else first)
        fresh = 6 // nb_ops if nb_ops > 1 else 0
        np.testing.assert_array_equal(y, np.concatenate([FRAMES[:fresh], 2 * FRAMES[fresh:]]))


def test_reset_starts_each_sample_afresh():
    graph = load_graph(load_graph(function(), state=MAPPING), state="reset")
    assert graph.state is None
    np.testing.assert_array_equal(graph.run([FRAMES], 6)[0], FRAMES)


def test_state_survives_new_params_and_shows_in_a_trace():
    graph = load_graph(built(), state=MAPPING)
    graph = graph.with_params(graph.params())
    _, (state,) = graph.state.step([FRAMES[1:2]], 1, [None])
    assert graph.native_call([FRAMES[1:2]], 1, state).trace()[-1].value.tolist() == [[4, 6]]


def test_an_unbatched_function_keeps_its_free_axes_and_scalars():
    inputs = [TensorInfo((None,), name="x"), TensorInfo((), name="count")]
    outputs = [TensorInfo((None,), name="y"), TensorInfo((), name="next")]
    source = Graph.from_function(lambda x, n: (x[1:] + n, n + np.float32(len(x))), inputs, outputs)
    graph = load_graph(source, batched=False, state={"count": "next"})
    assert (graph.batched, graph.batch_step, graph.input_infos[0].shape) == (False, 1, (None,))
    _, states = graph.state.step([np.zeros(5, "f")], 1, [None])
    assert graph.state.step([np.zeros(3, "f")], 1, states)[0][0].tolist() == [5, 5]


def test_a_state_that_its_input_cannot_take_fails_the_step_that_made_it():
    outputs = [NEXT.replace(shape=(1, None)), Y]
    source = Graph.from_function(lambda total, x: (np.tile(x, 2), x), [TOTAL, X], outputs)
    with pytest.raises(OpError, match=r"INVALID_OUTPUT: state 'total': expected shape \(1, 2\)"):
        load_graph(source, state=MAPPING).state.step([FRAMES[:1]], 1, [None])


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ("keep", 'expected "reset" or a mapping'),
        ({"sum": "next"}, r"one of the inputs \['total', 'x'\], got 'sum'"),
        ({"total": "sum"}, "one of the outputs"),
        ({"total": "wide"}, "does not match"),
        ({"total": "whole"}, "does not match"),
        ({"total": "next", "x": "next"}, "at least one input"),
    ],
)
def test_a_bad_mapping_is_refused(state, message):
    outputs = [NEXT, TensorInfo((1, 3), name="wide"), TensorInfo((1, 2), "int32", name="whole")]
    with pytest.raises(ModelError, match=message):
        load_graph(Graph.from_function(accumulate, [TOTAL, X], outputs), state=state)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_during_a_call_can_use_the_graph():
    entered, release = threading.Event(), threading.Event()

    def wait_once(x):
        if not entered.is_set():
            entered.set()
            release.wait()
        return x

    graph = Graph.from_function(wait_once, [X], [Y])
    caller = threading.Thread(target=graph.run, args=([FRAMES], 6))
    caller.start()
    entered.wait()
    child = multiprocessing.get_context("fork").Process(target=graph.run, args=([FRAMES], 6))
    child.start()
    release.set()
    caller.join()
    child.join(30)
    child.kill()
    assert child.exitcode == 0
