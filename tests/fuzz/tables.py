"""Fuzz the table reader with atheris: `python tests/fuzz/tables.py -max_total_time=300`."""

import math
import sys
import tempfile
from pathlib import Path

SAMPLES = [
    b'{"format": "mldev-timing-table", "version": 1, "about": {"model": "m"}, "rows": [\n'
    b'{"batches": 1, "seconds": 0.002, "spread": [0.001, 0.003], "stalls": [[0.5, 0.01]]},'
    b'{"batches": 8, "seconds": 1e-2}]}',
    b"ResNet-50\n\nbatch size,mean (ms),p99 (ms),card\n1,7.34,7.54,T4\n8,23.41,24.11,T4\n",
    b'\xef\xbb\xbfrun;Batch;time\r\n;;us\r\n1;1;"1.200,5"\r\n2;1;980,25\r\n3;1 024;2,5 ms\r\n',
    b"1\t250us\n4\t0.4 ms\n",
    b'{"batch": 1, "ms": 2.5, "card": null}\n{"batch": 4, "ms": "3"}\n',
]


def read_or_refuse(path):
    """Return whether the file loads. A table that loads must time every run that it covers."""
    from mldev.core.durations import Durations
    from mldev.device.settings import MAX_BATCHES
    from mldev.errors import ValidationError
    from mldev.timing import ModelTraits, Table
    from mldev.timing.base import bind

    try:
        table = Table.load(path)
    except ValidationError:
        return False
    low, high = min(table.times), max(table.times)
    model = ModelTraits(name="m", min_batches=low, max_batches=high, batch_step=1, costs=None)
    durations = Durations(bind(table, model, 0))
    for nb_batches in low, (low + high) // 2, high:
        if nb_batches > MAX_BATCHES:  # No model has such runs.
            break
        assert 0 <= durations.draw(nb_batches, nb_batches) < math.inf
    return True


def main():
    import atheris

    with atheris.instrument_imports(include=["mldev.timing", "mldev.files"]):
        import mldev.timing  # noqa: F401

    with tempfile.TemporaryDirectory() as folder:
        corpus, path = Path(folder, "corpus"), Path(folder, "table")
        corpus.mkdir()
        for index, sample in enumerate(SAMPLES):
            (corpus / str(index)).write_bytes(sample)

        def try_one(data):
            path.write_bytes(data)
            read_or_refuse(path)

        atheris.Setup([*sys.argv, "-timeout=2", str(corpus)], try_one)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
