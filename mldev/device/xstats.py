"""Extended statistics under DPDK's names, and the text of `dump`."""

from collections.abc import Iterable, Sequence

from mldev.device.catalog import Catalog
from mldev.device.model import Model
from mldev.device.queue_pair import QueuePair
from mldev.device.driver import Runtime
from mldev.errors import ValidationError


def device_xstats(catalog: Catalog) -> dict[str, int]:
    used = catalog.on_chip_used  # Read first: it settles the stops that have just finished.
    events = ("loaded", "unloaded", "started", "stopped")
    return {f"nb_models_{event}": catalog.events[event] for event in events} | {
        "on_chip_bytes_used": used
    }


def model_xstats(model: Model) -> dict[str, int]:
    return {f"{model.name}-{stat}": value for stat, value in model._slot.stats.read().items()}


def reset_xstats(catalog: Catalog, models: Sequence[Model], names: Iterable[str] | None) -> None:
    known = {name for model in models for name in model_xstats(model)}
    wanted = None if names is None else {names} if isinstance(names, str) else set(names)
    if unknown := (wanted or set()) - known - device_xstats(catalog).keys():
        raise ValidationError(f"no extended statistic is named {sorted(unknown)}")
    for model in models:
        for stat in model._slot.stats.read():
            if wanted is None or f"{model.name}-{stat}" in wanted:
                model._slot.stats.reset(stat)


def describe(runtime: Runtime, catalog: Catalog, queue_pairs: Sequence[QueuePair]) -> str:
    scheduler = runtime.scheduler
    lines = [f"{runtime.name}: {runtime.state.value}, {scheduler.unfinished} unfinished ops"]
    if runtime.crash_cause is not None:
        lines.append(f"crash: {runtime.crash_cause!r}")
    for engine in scheduler.engines:
        doing = "idle" if engine.run is None else f"running {engine.run.model.name!r}"
        lines.append(f"engine {engine.index}: {'hung' if engine.hung else doing}")
    lines += [
        f"queue pair {qp.index}: {qp.in_flight} of {qp.size} in flight, weight {qp.weight}, "
        f"{qp.stats()}"
        for qp in queue_pairs
    ]
    for model_id, model in sorted(catalog.models.items()):
        info = model.info
        lines.append(
            f"model {model_id} {info.name!r}: {model.state.value}, version {info.version!r}, "
            f"{info.min_batches} to {info.max_batches} batches, {info.wb_size} bytes of weights"
        )
    injector = scheduler.injector
    lines += [
        f"fault {each.rule!r}: fired {each.fired} times"
        for each in injector.op_rules + injector.call_rules
    ]
    lines += [f"{name}: {value}" for name, value in device_xstats(catalog).items()]
    return "\n".join(lines) + "\n"
