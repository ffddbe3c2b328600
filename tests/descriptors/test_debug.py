import json

import numpy as np
import pytest

from mldev.descriptors import DebugQueueDescriptor, WorkloadInfo
from mldev.errors import ValidationError
from mldev.tensor import TensorInfo


def test_prints_arm_nns_line(capsys):
    tensor = np.array([[1, -3], [4, 0]], np.int8)
    (passed,) = DebugQueueDescriptor(guid=7, layer_name="fc").execute(tensor)
    np.testing.assert_array_equal(passed, tensor)
    assert capsys.readouterr().out == (
        '{ "layerGuid": 7, "layerName": "fc", "outputSlot": 0, "shape": [2, 2], '
        '"min": -3, "max": 4, "data": [[1, -3], [4, 0]] }\n'
    )


def test_a_name_cannot_break_the_line(capsys):
    DebugQueueDescriptor(layer_name='a"\n\x1b').execute(np.float32(1 / 3))
    line = json.loads(capsys.readouterr().out)
    assert (line["layerGuid"], line["layerName"], line["data"]) == (0, 'a"\n\x1b', [0.333333])


def test_callback_gets_each_batch_read_only_and_nothing_is_printed(capsys):
    calls, info = [], TensorInfo((1, 2), "int64")
    descriptor = DebugQueueDescriptor(guid=3, slot_index=1, callback=lambda *a: calls.append(a))
    merged = np.arange(4, dtype=np.int64).reshape(2, 1, 2)
    descriptor.prepare(WorkloadInfo([info], [info]))(merged)
    merged[:] = 0
    assert [(g, s, a.tolist()) for g, s, a in calls] == [(3, 1, [[0, 1]]), (3, 1, [[2, 3]])]
    assert not calls[0][2].flags.writeable
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(("nb_inputs", "nb_outputs"), [(0, 1), (2, 1), (1, 0), (1, 2)])
def test_needs_one_input_and_one_output(nb_inputs, nb_outputs):
    info = WorkloadInfo([TensorInfo((1,))] * nb_inputs, [TensorInfo((1,))] * nb_outputs)
    with pytest.raises(ValidationError, match="expected 1"):
        DebugQueueDescriptor().validate(info)
