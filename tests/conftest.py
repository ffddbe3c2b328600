import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

from mldev.demo import tone_samples, tones_model
from support.commands import two_way_model

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def model_dir():
    """The corpus of real models, with core/, wide/ and beyond/ in it."""
    folder = os.environ.get("MLDEV_MODEL_DIR")
    if not folder:
        pytest.skip("MLDEV_MODEL_DIR is not set")
    return Path(folder)


@pytest.fixture
def clips(tmp_path, monkeypatch):
    """Work in a folder with tones.tflite, two.tflite, and these samples as clips.npy."""
    monkeypatch.chdir(tmp_path)
    Path("tones.tflite").write_bytes(tones_model())
    Path("two.tflite").write_bytes(two_way_model())
    samples, _ = tone_samples(5)
    np.save("clips.npy", samples)
    return samples
