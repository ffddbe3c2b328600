import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def model_dir():
    """The corpus of real models, with core/, wide/ and beyond/ in it."""
    folder = os.environ.get("MLDEV_MODEL_DIR")
    if not folder:
        pytest.skip("MLDEV_MODEL_DIR is not set")
    return Path(folder)
