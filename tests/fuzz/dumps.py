"""Fuzz the readers of dumps and samples. It needs atheris.

PYTHONPATH=tests python tests/fuzz/dumps.py -max_total_time=120
"""

import sys
import tempfile
import warnings
from pathlib import Path

import atheris


def main():
    with atheris.instrument_imports(include=["mldev", "zipfile"]):
        from support.dumps import read_damaged, seed_files

    warnings.simplefilter("error")
    with tempfile.TemporaryDirectory() as name:
        corpus = Path(name, "corpus")
        corpus.mkdir()
        for number, data in enumerate(seed_files()):
            (corpus / str(number)).write_bytes(data)
        limits = ["-timeout=2", "-rss_limit_mb=1024"]
        atheris.Setup(
            [*sys.argv, *limits, str(corpus)], lambda data: read_damaged(Path(name), data)
        )
        atheris.Fuzz()


if __name__ == "__main__":
    main()
