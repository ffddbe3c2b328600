"""anyio's cancel scopes. Only a program that has imported anyio can have any, and pays for them."""

import contextlib
import sys


async def raise_if_cancelled() -> None:
    """A call that waits only briefly, or not at all, would not notice a cancelled scope."""
    if "anyio" in sys.modules:
        import anyio.lowlevel

        await anyio.lowlevel.checkpoint_if_cancelled()


def shielded() -> contextlib.AbstractContextManager[object]:
    """Its block may wait, even in a cancelled scope."""
    if "anyio" not in sys.modules:
        return contextlib.nullcontext()
    import anyio

    return anyio.CancelScope(shield=True)
