"""`mldev demo`."""

import asyncio
from pathlib import Path
from typing import Annotated

import attrs
import typer

from mldev.cli.destinations import claim
from mldev.cli.output import JsonFlag, format_seconds, print_json, print_line
from mldev.demo import TONES, tone_samples, tones_model
from mldev.demo.tour import BURST_SIZE, QUEUE_PAIRS, tour
from mldev.files.arrays import growing_arrays, save_npz
from mldev.files.outputs import atomic_write


def demo(
    samples: Annotated[
        int, typer.Option(min=1, max=100_000, help="How many clips to classify or save.")
    ] = 10_000,
    seed: Annotated[int, typer.Option(min=0, help="Picks the clips.")] = 0,
    save: Annotated[
        Path | None, typer.Option(help="Only write the network, as a .tflite file.")
    ] = None,
    save_samples: Annotated[
        Path | None,
        typer.Option(help="Only write the clips: as .npy, or with their labels as .npz."),
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Classify noisy tones with a built-in int8 network.

    Example: mldev demo --save tones.tflite --save-samples clips.npz
    """
    if save or save_samples:
        claim([save, save_samples])
        _save(save, save_samples, samples, seed)
        saved = [str(path) for path in (save, save_samples) if path]
        if json:
            print_json({"saved": saved})
        else:
            print_line(f"Wrote {' and '.join(saved)}.")
        return
    result = asyncio.run(tour(samples, seed))
    if json:
        print_json(attrs.asdict(result))
        return
    print_line(
        f"An int8 network told {len(TONES)} noisy tones apart, "
        f"in bursts of {BURST_SIZE} ops on {QUEUE_PAIRS} queue pairs.",
        "bold",
    )
    latency = ", ".join(f"{name} {format_seconds(time)}" for name, time in result.latency.items())
    print_line(f"  accuracy    {result.accuracy:.1%} ({result.correct:,} of {samples:,} clips)")
    print_line(f"  throughput  {result.throughput:,.0f} ops/s")
    print_line(f"  latency     {latency}")
    print_line()
    failed = result.failed_op
    print_line(f"An op of {failed['nb_batches']} batches came back {failed['status']}:", "bold")
    print_line(f"  {failed['error']}")
    print_line()
    print_line("Next: mldev demo --save tones.tflite && mldev info tones.tflite")


def _save(model: Path | None, samples: Path | None, count: int, seed: int) -> None:
    if model:
        with atomic_write(model) as stream:
            stream.write(tones_model())
    if samples:
        clips, labels = tone_samples(count, seed)
        if samples.suffix.lower() == ".npz":
            save_npz(samples, {"audio": clips, "labels": labels})
        else:
            with growing_arrays(samples, ["audio"]) as (audio,):
                audio.extend(clips)
