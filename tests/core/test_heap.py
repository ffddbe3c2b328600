import random

import pytest

from mldev.core.heap import Entry, Heap
from mldev.core.limits import NEVER


@pytest.mark.parametrize("seed", range(20))
def test_the_first_entry_is_the_lowest_whatever_is_added_moved_or_removed(seed):
    rng, heap, entries, keys = random.Random(seed), Heap(), [Entry() for _ in range(40)], {}
    for step in range(2000):
        entry = rng.choice([*entries, *[heap.first or entries[0]] * 10])
        if rng.random() < 0.6:
            keys[entry] = rng.choice([step, rng.randrange(step + 1)]), step
            heap.push(entry, *keys[entry])
        elif keys.pop(entry, None):
            heap.remove(entry)
        assert heap.first is min(keys, key=keys.get, default=None)
        assert heap.lowest == min(keys.values(), default=[NEVER])[0]
