"""TFLite Micro as an oracle. Its wheel exists for few platforms, so elsewhere the test skips."""

import pytest


def micro(model, inputs):
    """The first output for one case, in the form that `assert_matches` wants of an oracle."""
    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    interpreter = runtime.Interpreter.from_bytes(model, arena_size=1 << 20)
    for index, value in enumerate(inputs):
        interpreter.set_input(value, index)
    interpreter.invoke()
    return [interpreter.get_output(0)]
