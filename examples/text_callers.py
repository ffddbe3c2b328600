"""Many callers share runs of one function of strings."""

import asyncio

import mldev


@mldev.batch(max_size=64)
def describe(texts: list[str]) -> list[str]:
    """Stands for a tokenizer and a model: it takes a whole batch at once."""
    return [f"{text.upper()} has {len(text)} characters" for text in texts]


async def main() -> None:
    replies = await asyncio.gather(*(describe(f"request {n}") for n in range(200)))
    print(replies[0], replies[-1], sep="\n")
    print(f"{len(replies)} calls took {describe.stats().batch_size.count} runs")


if __name__ == "__main__":
    asyncio.run(main())
