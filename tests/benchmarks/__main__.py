"""Runs the named benchmarks, or all: `python -m tests.benchmarks [TOPIC ...]`."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

TOPICS = (
    "batching",
    "serving",
    "scaling",
    "kernels",
    "backends",
    "sessions",
    "executors",
    "clock",
    "simulation",
    "logs",
    "prediction",
    "commands",
)

parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
parser.add_argument("topics", nargs="*", metavar="TOPIC", help=", ".join(TOPICS))
topics = parser.parse_args().topics or TOPICS
if unknown := set(topics) - set(TOPICS):
    parser.error(f"unknown topics {sorted(unknown)}; choose from {', '.join(TOPICS)}")

environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
failures = 0
for topic in topics:
    print(f"\n== {topic}", flush=True)
    # A process each, so that no topic inherits another's heap, threads or imports.
    # -P, so that the checkout does not hide the installed, compiled package.
    command = [sys.executable, "-P", "-m", f"benchmarks.{topic}"]
    failures += subprocess.run(command, env=environment, check=False).returncode != 0
sys.exit(failures)
