"""What the machine's steps are given."""

from hypothesis import strategies as st

from mldev.faults import Corrupt, Crash, Delay, Fail, Hang
from mldev.timing import Linear
from support.ledger import (
    FLAWS,
    ORACLES,
    Spec,
)

names = st.sampled_from(["merging", *ORACLES])
specs = st.builds(
    Spec,
    names,
    st.sampled_from([1, 1, 1, 2, 4]),
    st.sampled_from([None] * 14 + ["poison", "poison", *FLAWS]),
    st.sampled_from(["copied", "copied", "lent", "buffer"]),
    timeout=st.sampled_from([None, None, None, 0.001, 0.004, 0.008]),
    length=st.sampled_from([1, 1, 0, 3, 5]),
    priority=st.sampled_from([0, 0, 1, -1]),
    session=st.integers(0, 1),
)
# Ops of one model make company for one another.
like_bursts = st.builds(
    lambda name, burst: [spec._replace(name=name) for spec in burst],
    st.sampled_from(["merging", "stateful"]),
    st.lists(specs, min_size=2, max_size=5),
)
bursts = st.lists(specs, min_size=1, max_size=5) | like_bursts
transfers = st.sampled_from([None, None, Linear(0.001), Linear(per_unit=0.0005, jitter=0.5)])
load_options = st.fixed_dictionaries(
    {
        "buckets": st.sampled_from([None, [2, 4]]),
        "max_total_length": st.sampled_from([None, 6]),
        "pin": st.sampled_from([None, None, [0], [1], [0, 2]]),
        "transfer_in": transfers,
        "transfer_out": transfers,
    }
)
queues = st.integers(0, 1)
patiences = st.sampled_from([None, None, 0, 0.001, 0.003])
picks = st.integers(0, 7)
# What follows a call: so many turns of the loop, to provoke races, or so many seconds.
pauses = st.sampled_from([0, 0, 1, 1, 2, 3, 1e-9, 1e-9, 0.001, 0.002, 0.02])
fault_rules = st.builds(
    lambda kind, **options: Delay(0.005, **options) if kind is Delay else kind(**options),
    st.sampled_from([Hang, Fail, Delay, Corrupt, Crash]),
    model=st.none() | names,
    after=st.integers(0, 2),
    times=st.sampled_from([None, 1, 2]),
    probability=st.sampled_from([1.0, 0.5]),
)
