"""Fuzz the loader and the kernels:

PYTHONPATH=tests python tests/fuzz/models.py -max_total_time=300
"""

import sys
import tempfile
from pathlib import Path

import numpy as np


def main():
    import atheris

    with atheris.instrument_imports(include=["mldev"]):
        import mldev.loaders.tflite.native  # noqa: F401
    from support.damage import damage, sound_models
    from support.guards import runs_within_guards

    def mutate(data, max_size, seed):
        if seed % 3 == 0 or len(data) < 8:
            return atheris.Mutate(data, max_size)
        return damage(np.random.default_rng(seed), data)[:max_size]

    with tempfile.TemporaryDirectory() as corpus:
        for index, model in enumerate(sound_models()):
            Path(corpus, str(index)).write_bytes(model)
        limits = ["-timeout=5", "-rss_limit_mb=1024"]
        atheris.Setup([*sys.argv, *limits, corpus], runs_within_guards, custom_mutator=mutate)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
