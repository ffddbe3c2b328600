import numpy as np
import pytest

from mldev.descriptors import (
    InputQueueDescriptor,
    MemCopyQueueDescriptor,
    QueueDescriptor,
    WorkloadInfo,
)
from mldev.descriptors.memcopy import BatchRangeError
from mldev.errors import ValidationError
from mldev.tensor import TensorInfo

SIX = TensorInfo((2, 3))
HANDLE = np.zeros((2, 3), np.float32)


def test_base_holds_handles_and_extra_information():
    descriptor = QueueDescriptor(inputs=[HANDLE, None], outputs=[HANDLE], additional_info_object=7)
    assert descriptor.get_additional_information() == 7
    descriptor.validate_inputs_outputs(1, 1)
    with pytest.raises(ValidationError, match="input handle 1 is missing"):
        descriptor.validate_inputs_outputs(2, 1)
    with pytest.raises(ValidationError, match="output handle 1 is missing"):
        descriptor.validate_inputs_outputs(1, 2)


def test_memcopy_leaves_shape_and_quantization_free():
    info = WorkloadInfo([TensorInfo((2, 3), "int8", 0.5)], [TensorInfo((6,), "int8", 0.25, 3)])
    descriptor = MemCopyQueueDescriptor(inputs=[HANDLE], outputs=[HANDLE])
    descriptor.validate(info)
    source = np.arange(6, dtype=np.int8).reshape(1, 2, 3)
    (copied,) = descriptor.prepare(info)(source)
    assert copied.tolist() == [[0, 1, 2, 3, 4, 5]]
    assert not np.shares_memory(copied, source)


@pytest.mark.parametrize(
    ("inputs", "outputs", "handles", "message"),
    [
        ([SIX, SIX], [SIX], {}, "expected 1 input"),
        ([SIX], [], {}, "expected 1 output"),
        ([SIX], [TensorInfo((7,))], {}, "got 6 and 7"),
        ([SIX], [TensorInfo((6,), "int32")], {}, "got float32 and int32"),
        ([SIX], [SIX], {"inputs": [HANDLE]}, "as many input as output handles"),
        ([SIX], [SIX], {"inputs": [None], "outputs": [HANDLE]}, "input handle 0"),
        ([SIX], [SIX], {"inputs": [HANDLE], "outputs": [None]}, "output handle 0"),
    ],
)
def test_memcopy_rules(inputs, outputs, handles, message):
    with pytest.raises(ValidationError, match=f"^MemCopyQueueDescriptor: .*{message}"):
        MemCopyQueueDescriptor(**handles).validate(WorkloadInfo(inputs, outputs))


def test_built_in_descriptors_are_immutable():
    with pytest.raises(AttributeError):
        MemCopyQueueDescriptor().inputs = [HANDLE]


@pytest.mark.parametrize(
    ("declared", "step", "shape", "batches"),
    [((2, 3), 2, (4, 3), 4), ((5, 3), 1, (10, 3), 2), ((1, None), 1, (3, 99), 3)],
)
def test_input_counts_batches(declared, step, shape, batches):
    descriptor = InputQueueDescriptor(TensorInfo(declared), step, step, 8)
    assert descriptor.count_batches(TensorInfo(shape)) == batches


@pytest.mark.parametrize(
    ("actual", "error"),
    [
        (TensorInfo((0, 3)), BatchRangeError),
        (TensorInfo((3, 3)), BatchRangeError),
        (TensorInfo((10, 3)), BatchRangeError),
        (TensorInfo((2, 4)), ValidationError),
        (TensorInfo((6,)), ValidationError),
        (TensorInfo(()), ValidationError),
        (TensorInfo((2, 3), "float64"), ValidationError),
    ],
)
def test_input_tells_a_bad_count_from_a_bad_tensor(actual, error):
    with pytest.raises(ValidationError, match=r"expected .* got") as caught:
        InputQueueDescriptor(SIX, 2, 2, 8).count_batches(actual)
    assert caught.type is error
