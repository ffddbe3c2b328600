"""The operators that `tf.signal.stft` becomes."""

import numpy as np
import pytest

from mldev.debugging import compare, save_trace, trace
from support.tflite import Op, Tensor, assert_matches, build, constant, random_cases

FRAMES = Tensor((2, 3, 5, 12))
CASES = random_cases(np.random.default_rng(0), [FRAMES])


def spectrum(part, fft_length):
    bins = Tensor((), "complex64")
    transform = Op("RFFT2D", [FRAMES, constant(fft_length, "int32")], [bins])
    return build(transform, Op(part, [bins], [Tensor(())]))


@pytest.mark.parametrize("part", ["COMPLEX_ABS", "REAL", "IMAG", "CAST"])
@pytest.mark.parametrize("fft_length", [(1, 16), (1, 8), (4, 32), (8, 4)], ids=str)
def test_against_litert(part, fft_length):
    assert_matches(spectrum(part, fft_length), CASES)


@pytest.mark.parametrize("name", ["trace.npz", "trace.txt"])
def test_trace_and_compare(tmp_path, name):
    model = spectrum("COMPLEX_ABS", (1, 16))
    save_trace(tmp_path / name, trace(model, *CASES[0]))
    result = compare(model, CASES[0], tmp_path / name)
    assert result.passed
    assert [reason.split()[0] for _, reason in result.unpaired] == ["complex"]
