from pathlib import Path

import numpy as np
import pytest

from mldev.demo import tone_samples, tones_model
from support.commands import two_way_model


@pytest.fixture
def clips(tmp_path, monkeypatch):
    """Work in a folder with tones.tflite, two.tflite, and these samples as clips.npy."""
    monkeypatch.chdir(tmp_path)
    Path("tones.tflite").write_bytes(tones_model())
    Path("two.tflite").write_bytes(two_way_model())
    samples, _ = tone_samples(5)
    np.save("clips.npy", samples)
    return samples
