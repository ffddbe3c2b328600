"""Every topic comes through here, so none times anything but this checkout, compiled."""

import sys
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]


def require_the_right_build():
    import mldev.core

    installed = Path(mldev.__file__).parents[1]
    if not mldev.core.is_compiled():
        sys.exit(f'mldev in {installed} is not compiled: run `pip install ".[bench]"`')
    for pattern in "*.py", "*.pxd":
        for source in (CHECKOUT / "mldev").rglob(pattern):
            copy = installed / source.relative_to(CHECKOUT)
            if not copy.exists() or copy.read_bytes() != source.read_bytes():
                sys.exit(f"{source} has changed since it was installed: run `pip install .`")


if __name__ == "benchmarks":  # As `tests.benchmarks`, it only starts the topics.
    require_the_right_build()
