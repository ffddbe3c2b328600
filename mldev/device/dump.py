"""The text of `Device.dump`."""

from collections.abc import Iterator, Sequence

from mldev.device.catalog import Catalog
from mldev.device.deployment import Deployment
from mldev.device.driver import Driver
from mldev.device.queue_pair import QueuePair


def describe(driver: Driver, catalog: Catalog, queue_pairs: Sequence[QueuePair]) -> str:
    return "".join(f"{line}\n" for line in _lines(driver, catalog, queue_pairs))


def _lines(driver: Driver, catalog: Catalog, queue_pairs: Sequence[QueuePair]) -> Iterator[str]:
    scheduler = driver.scheduler
    unfinished = scheduler.ledger.count_unfinished()
    yield f"{driver.name}: {scheduler.state.value}, {unfinished} unfinished ops"
    if scheduler.crash_cause is not None:
        yield f"crash: {scheduler.crash_cause!r}"
    for engine in scheduler.engines.all:
        doing = "idle"
        if (run := engine.run) is not None:
            doing = f"running {run.model.name!r} for {(driver.now() - run.started) / 1e9:.3f} s"
        yield f"engine {engine.index}: {'hung' if engine.hung else doing}"
    for run in list(driver.leases):
        if run.abandoned:
            seconds = (driver.now() - run.started) / 1e9
            yield f"stuck: a call of {run.model.name!r} has not returned after {seconds:.3f} s"
    for link in scheduler.link_in, scheduler.link_out:
        if link.carried or link.heap is not None:
            yield (
                f"link {link.name}: {'idle' if link.heap is None else 'busy'}, "
                f"{link.count_waiting()} ops waiting, "
                f"{link.carried} carried in {link.busy_time / 1e9:g} s"
            )
    for qp in queue_pairs:
        yield (
            f"queue pair {qp.index}: {qp.in_flight} of {qp.size} in flight, weight {qp.weight}, "
            f"priority {qp.priority}, {qp.stats()}"
        )
    for deployment in catalog.deployments:
        yield from _model_lines(deployment)
    for each in scheduler.injector.op_rules + scheduler.injector.call_rules:
        yield f"fault {each.rule!r}: fired {each.fired} times"
    for name, value in catalog.xstats().items():
        yield f"{name}: {value}"


def _model_lines(deployment: Deployment) -> Iterator[str]:
    info, model = deployment.info, deployment.scheduled
    facts = [
        f"{model.state.value}, version {info.version!r}",
        f"{info.min_batches} to {info.max_batches} batches, {info.wb_size} bytes of weights",
        model.pin and f"pinned to engines {list(model.pin)}",
        deployment.sessions and f"{len(deployment.sessions)} open sessions",
        model.counts.dropped and f"{model.counts.dropped} ops dropped as too late",
    ]
    yield f"model {info.model_id} {info.name!r}: " + ", ".join(str(fact) for fact in facts if fact)
    for priority, calls in sorted(deployment.calls.queues.items(), reverse=True):
        yield (
            f"  infer at priority {priority}: {calls.queue.in_flight} of {calls.queue.size} "
            f"in flight, {calls.admission.contenders} callers waiting"
        )
