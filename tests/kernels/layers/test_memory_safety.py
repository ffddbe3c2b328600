"""No shape, option or damage makes generated code leave its buffers, on vectors of any width.

A failure here is a crash of the process.
"""

import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from mldev.errors import ValidationError
from mldev.kernels.jit import cpu
from mldev.kernels.jit.executable import Executable
from mldev.kernels.jit.view import Axis
from mldev.tensor import TensorInfo
from support import layers, tflite
from support.damage import damage, sound_models
from support.guards import guarded_memory, runs_within_guards
from support.operators.oracles import MAKERS, Trial
from support.operators.table import documented_types

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")


@pytest.mark.usefixtures("processor")
@pytest.mark.parametrize("number_format", layers.FORMATS)
def test_layers_equal_litert(rng, number_format):
    for widest in 3, 20, 70:
        ops = [
            layers.convolution(rng, number_format, most=8, widest=widest),
            layers.transpose_convolution(rng, number_format),
            layers.fully_connected(rng, number_format, most=widest),
        ]
        if number_format in layers.DEPTHWISE_FORMATS:
            ops.append(layers.depthwise_convolution(rng, number_format, most=8, widest=widest))
            ops.append(layers.convolution(rng, number_format, groups=2, most=8, widest=widest))
        if number_format in layers.TYPES:
            ops += [
                layers.pool(rng, f"{kind}_POOL_2D", number_format) for kind in ("MAX", "AVERAGE")
            ]
        if number_format in layers.HYBRID_FORMATS:
            # LiteRT sums this one in floats, and a clamp would leave little but its errors.
            ops[1].fields["fusedActivationFunction"] = tflite.NONE
        with guarded_memory():
            for op in ops:
                layers.check(rng, op)


@pytest.mark.usefixtures("processor")
@pytest.mark.parametrize("number_format", ["int8 per channel", "uint8"])
def test_layers_that_write_the_next_one_s_input_equal_litert(rng, number_format):
    """One whose last block spills, or whose result is also an output, has to write it as it is."""
    for channels, nb_outputs in (8, 1), (64, 1), (33, 1), (32, 3):
        ops = layers.separable_layers(rng, number_format, channels)
        model = tflite.build(*ops, outputs=[op.outputs[0] for op in ops[-nb_outputs:]])
        with guarded_memory():
            tflite.assert_matches(model, tflite.random_cases(rng, ops[0].inputs[:1]))


@pytest.mark.usefixtures("processor")
@pytest.mark.parametrize("number_format", ["int8 per channel", "uint8"])
def test_layers_that_pair_their_steps_equal_litert(rng, number_format, monkeypatch):
    """Also those that nearly can: their runs are odd, or their last block would be half idle."""
    monkeypatch.setattr(cpu.Cpu, "adds_faster", cpu.host().is_x86)
    for outputs, side, inputs, groups in [
        *[(64, 1, 32, 1), (128, 2, 9, 1), (64, 3, 4, 1), (128, 1, 36, 2)],
        *[(59, 1, 32, 1), (242, 1, 36, 2)],
        *[(64, 1, 34, 1), (64, 4, 3, 2), (128, 4, 3, 2), (96, 1, 32, 1)],
    ]:
        shapes = (2, 9, 8, inputs * groups), (outputs, side, side, inputs), (2, 9, 8, outputs)
        *tensors, y = layers.operands(rng, number_format, shapes)
        options = {"strideH": 1, "strideW": 1, "padding": tflite.SAME}
        with guarded_memory():
            layers.check(rng, tflite.Op("CONV_2D", tensors, [y], "Conv2DOptions", **options))


@pytest.mark.usefixtures("processor")
@pytest.mark.parametrize("number_format", ["int8 per channel", "uint8", "int16"])
def test_layers_with_inputs_that_nothing_reads_equal_litert(rng, number_format):
    for outputs, side, inputs, groups, share in [
        *[(64, 1, 128, 1, 0.7), (64, 3, 24, 1, 0.8), (20, 3, 8, 2, 0.9)],
        *[(5, 2, 7, 1, 0.8), (16, 1, 20, 1, 1.0)],
    ]:
        shapes = (2, 8, 7, inputs * groups), (outputs, side, side, inputs), (2, 8, 7, outputs)
        x, weights, bias, y = layers.operands(rng, number_format, shapes)
        weights.data[:, rng.random(shapes[1][1:]) < share] = weights.zero_point
        options = {"strideH": 1, "strideW": 1, "padding": tflite.SAME}
        op = tflite.Op("CONV_2D", [x, weights, bias], [y], "Conv2DOptions", **options)
        with guarded_memory():
            layers.check(rng, op)


@pytest.mark.usefixtures("processor")
@pytest.mark.parametrize("number_format", ["int8 per channel", "uint8"])
def test_convolutions_that_pair_their_rows_equal_litert(rng, number_format):
    for outputs, across, inputs, stride in (
        (16, 3, 16, 1),
        (64, 3, 16, 2),
        (21, 1, 49, 1),
        (64, 5, 11, 1),
    ):
        padding = layers.pick(rng, tflite.SAME, tflite.VALID)
        size = (6, 9 * stride) if padding == tflite.SAME else (8, 8 * stride + across)
        shapes = (2, *size, inputs), (outputs, 3, across, inputs), (2, 6, 9, outputs)
        x, weights, bias, y = layers.operands(rng, number_format, shapes)
        if outputs == 21:  # A bias may come with each op.
            bias.data = None
        options = {"strideH": 1, "strideW": stride, "padding": padding}
        op = tflite.Op("CONV_2D", [x, weights, bias], [y], "Conv2DOptions", **options)
        with guarded_memory():
            layers.check(rng, op)


@pytest.mark.usefixtures("processor")
@pytest.mark.parametrize("dtype", ["float32", "int8", "int16"])
def test_operators_equal_litert(dtype):
    for name, types in documented_types().items():
        if name in MAKERS and dtype in types:
            trial = Trial(name, dtype, seed=1)
            with guarded_memory():
                tflite.assert_matches(trial.declare_shapes(), trial.cases, oracle=trial.oracle)


def test_damaged_files(rng):
    outcomes = [
        runs_within_guards(damage(rng, model)) for model in sound_models() for _ in range(5)
    ]
    assert 0.05 < np.mean(outcomes) < 0.95


@pytest.mark.parametrize(
    ("axis", "start"),
    [(Axis(9, 4), 0), (Axis(8, 4), 1), (Axis(8, -4), 24), (Axis(2, 4, np.array([0, 8])), 0)],
    ids=["length", "start", "stride", "table"],
)
def test_a_view_that_reaches_past_its_buffer_is_refused(axis, start):
    with pytest.raises(ValidationError, match=r"reach bytes -?\d+ to \d+ of 32"):
        Executable(lambda _, views: [views[0].with_axes([axis], start).copy()], [TensorInfo([8])])


def test_an_array_of_another_size_is_refused():
    kernel = Executable(lambda _, views: [views[0].copy()], [TensorInfo([8])])
    with pytest.raises(ValueError, match="broadcast"):
        kernel(np.zeros((2, 7), np.float32))


UNCHECKED = """
import numpy, mldev, support.guards
from mldev.kernels.jit import calls, executable, view

calls.KernelCall._refuse = lambda *_: None
with support.guards.guarded_memory():
    too_long = lambda _, views: [views[0].with_axes([view.Axis(view.SLACK, 4)]).copy()]
    executable.Executable(too_long, [mldev.TensorInfo([8])])(numpy.zeros((3, 8), "float32"))
"""


def test_the_guards_catch_what_the_check_refuses():
    result = subprocess.run([sys.executable, "-c", UNCHECKED], cwd=Path(layers.__file__).parents[1])
    assert -result.returncode in (signal.SIGSEGV, signal.SIGBUS)
