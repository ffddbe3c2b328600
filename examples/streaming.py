"""Two microphones stream through one model, each in a session that keeps its own loudness."""

import asyncio

import numpy as np

import mldev
from mldev import TensorInfo

RATE = 16_000
FRAME = 160
THRESHOLD = 0.1


def listen(frames, loudness):
    """Smooths the power of each stream, so that a lone click does not count as a sound."""
    loudness = 0.9 * loudness + 0.1 * np.mean(frames**2, axis=1)
    return loudness > THRESHOLD, loudness


DETECTOR = mldev.Graph.from_function(
    listen,
    inputs=[TensorInfo((1, FRAME), name="frame"), TensorInfo((1,), name="loudness")],
    outputs=[TensorInfo((1,), "bool", name="heard"), TensorInfo((1,), name="next_loudness")],
)


def record(tone_at: float) -> np.ndarray:
    """One second of faint noise, with a click at 0.1 s and a tone from `tone_at` on."""
    time = np.arange(RATE) / RATE
    signal = np.random.default_rng(0).normal(0, 0.01, RATE)
    signal[RATE // 10] = 8
    signal += np.sin(2 * np.pi * 440 * time) * (time >= tone_at)
    return signal.astype(np.float32).reshape(-1, 1, FRAME)


async def first_sound(model: mldev.Model, frames: np.ndarray) -> float | None:
    with model.session() as session:
        for step, frame in enumerate(frames):
            (heard,) = await session.infer(frame)
            if heard[0]:
                return step * FRAME / RATE
    return None


async def main() -> None:
    async with mldev.Device() as device:
        # merge=True lets the steps of both sessions share a call of `listen`.
        model = await device.deploy(DETECTOR, state={"loudness": "next_loudness"}, merge=True)
        times = await asyncio.gather(*(first_sound(model, record(at)) for at in (0.3, 0.7)))
    for microphone, time in enumerate(times):
        print(f"microphone {microphone} heard a sound at {time:.2f} s")


if __name__ == "__main__":
    asyncio.run(main())
