import asyncio
import re

import numpy as np
import pytest

from mldev import Device, Op, StateError, TensorInfo, ValidationError
from mldev.timing import Linear, Roofline, Table, TimingModel
from support.functions import call, doubler, ends, graph_of, run_all, sample, starts

pytestmark = pytest.mark.mldev_virtual

PER_UNIT = Linear(per_unit=1.0)
LONGEST = 2**31


async def run_lengths(lengths, batches=1, **options):
    """One burst with these lengths, and the lengths in each run that it made."""
    runs = []
    async with Device() as device:
        model = await device.deploy(doubler(runs), merge=True, **options)
        ops = [Op(model, sample(length, batches), length=length) for length in lengths]
        return await run_all(device.queue_pairs[0], ops), runs


async def test_with_no_buckets_length_keeps_no_ops_apart():
    ops, runs = await run_lengths([0, 500, 3], timing=PER_UNIT)
    assert (runs, ends(ops)) == ([[0, 500, 3]], [503] * 3)


async def test_length_is_that_of_each_batch_and_one_by_default():
    ops, _ = await run_lengths([5, 2], batches=3, timing=PER_UNIT)
    assert ends(ops) == [21, 21]
    async with Device(timing=PER_UNIT) as device:
        model = await device.deploy(doubler())
        assert await call(model) == (None, 21 + 1)
        assert await call(model, length=np.uint8(7)) == (None, 22 + 7)
        assert Op(model, sample(0)).length == 1


async def test_only_ops_of_one_bucket_merge_and_each_counts_as_its_length():
    ops, runs = await run_lengths([4, 5, 9, 0, 8, 100, 3], buckets=[4, 8], timing=PER_UNIT)
    assert runs == [[4, 0, 3], [5, 8], [9, 100]]
    assert sorted(set(ends(ops))) == [12, 12 + 16, 12 + 16 + 109]


async def test_buckets_pad_nothing():
    free, shapes = TensorInfo((1, None), "float32"), []
    async with Device() as device:
        graph = graph_of(lambda rows: shapes.append(rows.shape) or rows, free)
        model = await device.deploy(graph, merge=True, buckets=[8])
        calls = [model.infer(np.ones((1, n), "float32"), length=n) for n in (3, 5, 3)]
        assert [y.shape for (y,) in await asyncio.gather(*calls)] == [(1, 3), (1, 5), (1, 3)]
    assert shapes == [(2, 3), (1, 5)]


@pytest.mark.parametrize(
    ("lengths", "options", "expected"),
    [
        ([4, 6, 1, 9], {}, [[4, 6], [1, 9]]),
        ([2, 11, 2, 2], {}, [[2], [11], [2, 2]]),
        ([11, 0, 12], {}, [[11], [0], [12]]),
        ([10, 0, 0], {}, [[10, 0, 0]]),
        ([1, 1, 1], {"buckets": [5]}, [[1, 1], [1]]),
        ([1, 1], {"buckets": [16]}, [[1], [1]]),
        ([1, 1, 1], {"max_batches": 2}, [[1, 1], [1]]),
        ([2, 3, 1], {"batches": 2}, [[2, 2, 3, 3], [1, 1]]),
    ],
)
async def test_max_total_length_bounds_a_merged_run(lengths, options, expected):
    _, runs = await run_lengths(lengths, max_total_length=10, **options)
    assert runs == expected


async def test_the_bound_holds_for_company_from_other_queues():
    runs = []
    async with Device(queue_pairs=3) as device:
        model = await device.deploy(doubler(runs), merge=True, max_total_length=10)
        for qp, length in zip(device.queue_pairs, [6, 5, 4], strict=True):
            qp.enqueue_burst_nowait([Op(model, sample(length), length=length)])
    assert runs == [[6, 4], [5]]


@pytest.mark.parametrize(
    ("lengths", "buckets", "expected"),
    [
        ([4, 5], None, [9, 9]),
        ([4, 6], None, [0, 0]),
        ([11], None, [0]),
        ([1, 5, 2], [4], [0, 9, 0]),
    ],
)
async def test_a_run_that_is_full_by_length_waits_for_no_company(lengths, buckets, expected):
    ops, _ = await run_lengths(lengths, max_total_length=10, max_wait=9.0, buckets=buckets)
    assert starts(ops) == expected


async def test_a_rare_bucket_is_not_starved_by_a_busy_one():
    async with Device(timing=Linear(1.0)) as device:
        model = await device.deploy(doubler(), merge=True, max_batches=2, buckets=[4, 8])
        busy = [call(model, after=k / 4) for k in range(40)]
        rare, *_ = await asyncio.gather(call(model, after=0.6, length=8), *busy)
    assert rare == (None, 3)


class Own(TimingModel):
    per_unit = 0.5

    def seconds(self, nb_batches):
        return 2.0


@pytest.mark.parametrize(
    "timing", [Linear(2.0, per_unit=0.5), Table({1: 2.0, 32: 2.0}, per_unit=0.5), Own()]
)
async def test_every_timing_model_takes_per_unit(timing):
    ops, _ = await run_lengths([2, 4], timing=timing)
    assert ends(ops) == [5, 5]
    assert Roofline(1e9, 1e9, per_unit=0.5).per_unit == 0.5


async def test_per_unit_is_added_before_jitter():
    by_length, _ = await run_lengths([4], timing=Linear(1.0, per_unit=0.5, jitter=0.5))
    fixed, _ = await run_lengths([4], timing=Linear(3.0, jitter=0.5))
    times = [ops[0].completed_at - ops[0].started_at for ops in (by_length, fixed)]
    assert times[0] == pytest.approx(times[1]) != 3


async def test_the_greatest_lengths_add_up():
    options = {"max_batches": 65_535, "timing": Linear(per_unit=2**-20)}
    ops, _ = await run_lengths([LONGEST] * 3, 20_000, max_total_length=40_000 * LONGEST, **options)
    assert ends(ops) == [40_000 * 2**11, 40_000 * 2**11, 60_000 * 2**11]


@pytest.mark.parametrize("length", [-1, LONGEST + 1, 2**70, 1.0, "1", None, True], ids=repr)
async def test_a_bad_length_is_a_wrong_call(device, model, length):
    named, op = f"length: .*{re.escape(repr(length))}", Op(model, sample(0), length=2)
    with pytest.raises(ValidationError, match=named):
        Op(model, sample(0), length=length)
    with pytest.raises(ValidationError, match=named):
        op.length = length
    with pytest.raises(ValidationError, match=named):
        await model.infer(sample(0), length=length)
    assert (op.length, device.stats().enqueued_count) == (2, 0)


async def test_the_length_of_an_op_in_flight_is_fixed(qp, model):
    qp.enqueue_burst_nowait([op := Op(model, sample(0))])
    with pytest.raises(StateError, match="in flight"):
        op.length = 2


@pytest.mark.parametrize(
    ("option", "value", "shown"),
    [
        ("buckets", [8, 4], "8, 4"),
        ("buckets", [4, 4], "4, 4"),
        ("buckets", [-1], "-1"),
        ("buckets", [2**70], str(2**70)),
        ("buckets", [1.5], "1.5"),
        ("buckets", [[1], [2, 3]], "1"),
        ("buckets", 32, "32"),
        ("buckets", "32", "32"),
        ("buckets", {32}, "32"),
        ("max_total_length", 0, "0"),
        ("max_total_length", 2**70, str(2**70)),
        ("max_total_length", 1.5, "1.5"),
    ],
)
async def test_bad_options_are_refused_by_name_and_value(device, option, value, shown):
    with pytest.raises(ValidationError, match=f"{option}: .*{shown}"):
        await device.load(doubler(), **{option: value})
    assert device.models == ()
