import dataclasses

import attrs
import numpy as np
import pytest

from mldev.descriptors import (
    ConcatQueueDescriptor,
    DebugQueueDescriptor,
    MemCopyQueueDescriptor,
    PreCompiledQueueDescriptor,
    QueueDescriptor,
)
from mldev.errors import ErrorCode, OpError, ValidationError
from mldev.graph import GraphBuilder
from mldev.tensor import TensorInfo

PAIR = TensorInfo((1, 2))
SAMPLES = np.arange(6, dtype=np.float32).reshape(3, 2)


class Scale(QueueDescriptor):
    def validate(self, info):
        if info.input_infos[0].dtype != np.float32:
            raise ValidationError("float32 only")

    def infer_outputs(self, input_infos):
        return input_infos

    def execute(self, x):
        assert x.shape == PAIR.shape
        return [x * self.factor]


class PlainScale(Scale):
    def __init__(self, factor):
        self.factor = factor


class PoliteScale(Scale):
    def __init__(self, factor, **keywords):
        super().__init__(**keywords)
        self.factor = factor


class BufferScale(PlainScale):
    buffer = np.empty(PAIR.shape, np.float32)

    def execute(self, x):
        return (np.multiply(x, self.factor, out=self.buffer),)


def decorated(decorator):
    return decorator(type("Decorated", (Scale,), {"__annotations__": {"factor": int}}))


def single(descriptor, info=PAIR, **keywords):
    builder = GraphBuilder("single")
    return builder.build(*builder.add(descriptor, builder.input(info), **keywords))


@pytest.mark.parametrize(
    "kind",
    [
        PlainScale,
        PoliteScale,
        BufferScale,
        decorated(dataclasses.dataclass),
        decorated(dataclasses.dataclass(frozen=True, slots=True)),
        decorated(attrs.define),
        decorated(attrs.frozen),
    ],
)
def test_a_users_descriptor_may_be_written_in_any_way(kind):
    graph = single(kind(3))
    np.testing.assert_array_equal(graph.run([SAMPLES], 3)[0], SAMPLES * 3)
    assert kind(3).get_additional_information() is None
    assert (graph.execution, graph.concurrent, graph.costs) == ("thread", False, None)
    with pytest.raises(ValidationError, match="float32 only"):
        single(kind(3), TensorInfo((1, 2), "int8"))


@pytest.mark.parametrize(
    ("execute", "message"),
    [
        (lambda x: x, "a sequence of 1 arrays, got ndarray"),
        (lambda x: [x, x], "a sequence of 1 arrays, got 2"),
        (lambda x: [x[0]], r"expected float32 \(1, 2\), got float32 \(2,\)"),
        (lambda x: [x.astype(float)], "got float64"),
    ],
)
def test_a_users_results_are_checked(execute, message):
    descriptor = Scale()
    descriptor.execute = execute
    with pytest.raises(OpError, match=message) as caught:
        single(descriptor).run([SAMPLES], 3)
    assert caught.value.code is ErrorCode.INVALID_OUTPUT


def test_a_users_descriptor_cannot_write_to_its_inputs():
    descriptor = Scale()
    descriptor.execute = lambda x: [np.negative(x, out=x)]
    with pytest.raises(ValueError, match="read-only"):
        single(descriptor).run([SAMPLES.copy()], 3)


def test_execute_overrides_a_built_in_kernel():
    class Negate(MemCopyQueueDescriptor):
        def execute(self, x):
            return [-super().execute(x)[0]]

    graph = single(Negate())
    np.testing.assert_array_equal(graph.run([SAMPLES], 3)[0], -SAMPLES)
    assert graph.execution == "thread"


def test_precompiled_runs_inside_a_graph():
    with pytest.raises(ValidationError, match="outputs="):
        single(PreCompiledQueueDescriptor(np.sqrt))
    graph = single(PreCompiledQueueDescriptor(np.sqrt), outputs=[PAIR])
    np.testing.assert_array_equal(graph.run([SAMPLES], 3)[0], np.sqrt(SAMPLES))


def test_descriptors_in_a_graph_hold_no_handles():
    descriptor = MemCopyQueueDescriptor(inputs=[SAMPLES], outputs=[SAMPLES])
    graph = single(descriptor)
    assert graph.workloads[0].descriptor.inputs == graph.workloads[0].descriptor.outputs == ()
    assert len(descriptor.inputs) == 1
    assert (graph.execution, graph.concurrent) == ("native", True)


def test_constants_are_copied_folded_and_can_be_replaced():
    builder, weights = GraphBuilder(), np.array([[7, 8]], np.float32)
    (folded,) = builder.add(MemCopyQueueDescriptor(), builder.constant(weights))
    builder.constant(np.zeros(100))
    graph = builder.build(*builder.add(ConcatQueueDescriptor(1), builder.input(PAIR), folded))
    weights[:] = 0
    assert len(graph.workloads) == 1
    assert graph.params() == np.float32([7, 8]).tobytes()
    updated = graph.with_params(np.float32([5, 6]))
    assert updated.run([SAMPLES[:1]], 1)[0].tolist() == [[0, 1, 5, 6]]
    assert graph.run([SAMPLES[:1]], 1)[0].tolist() == [[0, 1, 7, 8]]
    with pytest.raises(ValidationError, match="expected 8 bytes, got 3"):
        graph.with_params(b"abc")
    with pytest.raises(ValidationError, match="expected bytes, got int"):
        graph.with_params(8)


def test_outputs_share_no_memory_and_have_distinct_names():
    builder = GraphBuilder()
    x, scalar = builder.input(PAIR, "x"), builder.constant(np.int32(4))
    graph = builder.build(x, x, scalar)
    first, second, third = graph.run([SAMPLES], 3)
    assert not np.shares_memory(first, SAMPLES)
    assert not np.shares_memory(first, second)
    assert third.tolist() == [4, 4, 4]
    assert [info.name for info in graph.output_infos] == ["x", "x_1", "output_2"]


@pytest.mark.parametrize(("output_shape", "step"), [((2, 3), 2), ((3, 2), 1), ((6,), 1)])
def test_batch_step_is_the_shared_axis_0(output_shape, step):
    graph = single(MemCopyQueueDescriptor(), TensorInfo((2, 3)), outputs=[TensorInfo(output_shape)])
    assert graph.batch_step == step
    (output,) = graph.run([np.zeros((4, 3), np.float32)], 2)
    assert output.shape == (2 * output_shape[0], *output_shape[1:])


def test_trace_gives_every_tensor_in_order():
    builder, seen = GraphBuilder(), []
    (doubled,) = builder.add(PlainScale(2), builder.input(PAIR), name="double")
    builder.add(DebugQueueDescriptor(callback=lambda *call: seen.append(call)), doubled)
    graph = builder.build(*builder.add(ConcatQueueDescriptor(1), doubled, doubled))
    graph.trace([SAMPLES[:1]], 1)
    records = graph.trace([SAMPLES], 3)
    assert [(r.guid, r.layer_name, r.slot_index, r.tensor_index) for r in records] == [
        (0, "double", 0, 1),
        (1, "Debug:1", 0, 2),
        (2, "Concat:2", 0, 3),
    ]
    np.testing.assert_array_equal(records[2].value, np.tile(SAMPLES * 2, 2))
    assert len(seen) == 4


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda b, x: b.add(MemCopyQueueDescriptor, x), "QueueDescriptor instance"),
        (lambda b, x: b.add(MemCopyQueueDescriptor(), (x,)), "unpack"),
        (lambda b, x: b.add(MemCopyQueueDescriptor(), x, outputs=[(1, 2)]), "TensorInfo"),
        (lambda b, x: b.add(MemCopyQueueDescriptor(), x, outputs=[TensorInfo((3,))]), "elements"),
        (lambda b, x: b.add(QueueDescriptor(), x), "define infer_outputs"),
        (lambda b, x: b.build(GraphBuilder().input(PAIR)), "another GraphBuilder"),
        (lambda b, x: b.build(), "at least one output"),
        (lambda b, x: b.input(TensorInfo((1, None))), "free axis"),
        (lambda b, x: b.input(TensorInfo((1 << 20, 1 << 20))), "above the limit"),
        (lambda b, x: b.constant([1.0, 2.0], PAIR), "expected float32"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(mistake, message):
    builder = GraphBuilder()
    x = builder.input(PAIR)
    with pytest.raises(ValidationError, match=message):
        mistake(builder, x)
    graph = builder.build(x)
    assert (len(graph.network.tensors), graph.workloads) == (1, ())
