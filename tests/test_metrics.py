import asyncio
import subprocess
import sys

import pytest
from prometheus_client import CollectorRegistry, generate_latest

import mldev
from mldev.faults import Fail
from mldev.timing import Linear
from support.prometheus import samples_of


def same(items):
    return items


def scrape(*sources):
    registry = CollectorRegistry(auto_describe=True)
    registry.register(mldev.metrics.Collector(*sources))
    return samples_of(generate_latest(registry).decode())


@pytest.mark.mldev_virtual
async def test_a_scrape_from_another_thread_has_every_figure():
    batched = mldev.batch(same, max_size=4, timing=Linear(0.1))
    async with mldev.Device(queue_size=8, faults=[Fail(times=1)]) as device, batched.on(device):
        calls = asyncio.gather(*map(batched, range(13)), return_exceptions=True)
        await asyncio.sleep(0.15)
        samples = await asyncio.to_thread(scrape, device)
        await calls
    expected = {
        ("mldev_waiting_callers", "same"): 1,
        ("mldev_queued_ops", "same"): 4,
        ("mldev_running_ops", "same"): 4,
        ("mldev_stuck_calls", "same"): 0,
        ("mldev_succeeded_ops_total", "same"): 3,
        ("mldev_dropped_ops_total", "same"): 0,
        ("mldev_failed_ops_total", "same", "DEVICE_FAULT"): 1,
        ("mldev_failed_ops_total", "same", "TIMEOUT"): 0,
        ("mldev_run_time_seconds_bucket", "same", "0.05"): 0,
        ("mldev_run_time_seconds_bucket", "same", "0.1"): 1,
        ("mldev_run_time_seconds_bucket", "same", "+Inf"): 1,
        ("mldev_run_time_seconds_sum", "same"): 0.1,
        ("mldev_batch_size_sum", "same"): 4,
        ("mldev_queue_wait_seconds_bucket", "same", "0.05"): 4,
    }
    assert {key: samples[key] for key in expected} == expected


async def test_models_of_one_name_add_up_and_none_counts_twice():
    first, second, idle = mldev.batch(same), mldev.batch(same), mldev.batch(same, name="idle")
    await first.many(range(2))
    async with mldev.Device() as device, first.on(device) as model, second.on(device):
        await first(1)
        await second.many(range(4))
        assert scrape(device, model)["mldev_succeeded_ops_total", "same"] == 5
        samples = scrape(first, device, model, first, idle)
    assert samples["mldev_succeeded_ops_total", "same"] == 7
    assert samples["mldev_succeeded_ops_total", "idle"] == 0


async def test_a_method_counts_once_through_its_class_and_its_instance():
    class Service:
        method = mldev.batch(lambda self, items: items, name="method")

    one, other = Service(), Service()
    await one.method(1)
    await other.method(1)
    key = "mldev_succeeded_ops_total", "method"
    assert scrape(one.method, one.method)[key] == 1
    assert scrape(one.method, Service.method)[key] == 2


@pytest.mark.parametrize(
    ("name", "label"),
    [('a"} 1\nb\\{', 'a"} 1\nb\\{'), ("é\udcff", "é\\udcff")],
    ids=["marks", "bytes"],
)
def test_a_name_stays_a_label(name, label):
    assert {key[1] for key in scrape(mldev.batch(same, name=name))} == {label}


def test_a_wrong_source_and_a_missing_extra():
    with pytest.raises(mldev.ValidationError, match="expected a Device, a Model or a batched"):
        mldev.metrics.Collector(same)
    script = "import sys; sys.modules['prometheus_client'] = None; import mldev.metrics"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "pip install 'mldev-sim[metrics]'" in result.stderr
