"""Giving a loaded model another version, between one run and the next."""

import asyncio
import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import attrs

from mldev.core.lifecycle import MODEL_CALLS, DeviceState, ModelState, next_state, refusal
from mldev.core.rules import Rules
from mldev.core.scheduler import Scheduler
from mldev.core.stats import Counters
from mldev.device.catalog import Catalog
from mldev.device.deployment import Deployment, placement
from mldev.device.driver import Driver
from mldev.device.endpoint import Endpoint
from mldev.device.session import Session
from mldev.device.settings import LoadOptions, LoadSettings
from mldev.device.waiters import join
from mldev.device.workers import work
from mldev.engines.base import Engine
from mldev.engines.placement import Maker
from mldev.engines.remote import ExecutorEngine
from mldev.errors import ModelError, StateError
from mldev.graph import Graph
from mldev.graph.state import spell
from mldev.loaders import ModelSource
from mldev.tensor import TensorInfo


async def replace(
    catalog: Catalog, deployment: Deployment, source: ModelSource, warmup: Any, options: LoadOptions
) -> None:
    driver, old = deployment.driver, deployment.scheduled
    _require_replaceable(deployment)
    async with deployment.replacing:
        _require_replaceable(deployment)
        settings = deployment.settings.for_next_version(deployment.info.name, source, options)
        if settings.packed != deployment.packed:
            raise _refusal(old.name, f"ops have the {deployment.info.io_layout} layout")
        async with placement(driver, settings).opened(settings.maker(source)) as (new, engine):
            _require_replaceable(deployment)
            _require_same_tensors(old.name, new, deployment.graph)
            graph = _with_names_of(deployment.graph, new)
            _require_same_ops(deployment.rules_for(graph, engine, settings), old.rules)
            catalog.require_room(deployment, graph)
            if warmup is not None:
                await _warm_up(driver, graph, engine, settings, warmup)
            await _between_runs(deployment)
            catalog.require_room(deployment, graph)
            driver.check_faults("load", old.name, old)
            deployment.adopt(graph, engine, settings)


async def reload_params(deployment: Deployment, buffer: Any) -> None:
    """For a model that is `UPDATING`. Another runtime's parameters are a whole file."""
    old, model, settings = deployment.graph, deployment.scheduled, deployment.settings
    if reads_file := settings.executor == "process" and old.backend not in ("native", "function"):
        with contextlib.suppress(TypeError, ValueError):  # `with_params` names the fault.
            buffer = memoryview(buffer).tobytes()
    maker = Maker(partial(old.with_params, buffer), "the params", reads_file)
    async with placement(deployment.driver, settings).opened(maker) as (graph, engine):
        if model.state is not ModelState.UPDATING:  # The device has closed meanwhile.
            raise refusal(model.state, "update_params", f"model {model.name!r}")
        deployment.use(_with_names_of(old, graph), engine)


async def _between_runs(deployment: Deployment) -> None:
    """A run that was filled by the old rules must not reach the new version."""
    while True:
        _require_replaceable(deployment)  # It lets time catch up, which may start a run.
        if not deployment.driver.scheduler.awaits_worker(deployment.scheduled):
            return
        await asyncio.sleep(0)


def _require_replaceable(deployment: Deployment) -> None:
    model = deployment.scheduled
    deployment.driver.enter()
    next_state(MODEL_CALLS, model.state, "replace", f"model {model.name!r}")
    if deployment.sessions:
        raise StateError(
            f"cannot replace: model {model.name!r} has {len(deployment.sessions)} open session(s)"
        )
    if model.stateful and (model.unfinished or deployment.calls.count_waiting()):
        raise StateError(f"cannot replace: model {model.name!r} has unfinished steps of a session")


def _refusal(name: str, why: str) -> ModelError:
    return ModelError(f"cannot replace model {name!r}: its {why}")


def _require_same_tensors(name: str, new: Graph, old: Graph) -> None:
    """Their names may differ, but one that has moved would cross two tensors."""
    for role in "input", "output", "optional":
        had, has = (getattr(graph, f"{role}_infos") for graph in (old, new))
        names = [info.name for info in had]
        moved = any(
            info.name in names and names[at : at + 1] != [info.name] for at, info in enumerate(has)
        )
        if had != has or moved:
            raise _refusal(name, f"{role} tensors are {_spell(had)}, not {_spell(has)}")
    if (new.batched, len(new.unranked_inputs)) != (old.batched, len(old.unranked_inputs)):
        raise _refusal(name, f"ops have other ranks or axes (batched={old.batched})")


def _spell(infos: Sequence[TensorInfo]) -> str:
    return "[" + ", ".join(f"{info.name!r}: {spell(info)}" for info in infos) + "]"


def _with_names_of(old: Graph, new: Graph) -> Graph:
    """Callers go on using the names that they know."""
    kept = "input_infos", "output_infos", "optional_infos", "input_aliases", "unranked_inputs"
    return attrs.evolve(new, **{field: getattr(old, field) for field in kept})


def _require_same_ops(new: Rules, old: Rules) -> None:
    """Every op that was valid must stay so."""
    if new.stateful != old.stateful:
        raise _refusal(old.name, f"ops are {'' if old.stateful else 'not '}steps of a session")
    if new.min_batches > old.min_batches or new.max_batches < old.max_batches:
        raise _refusal(
            old.name,
            f"ops may have {old.min_batches} to {old.max_batches} batches, "
            f"and the new range is {new.min_batches} to {new.max_batches}",
        )


async def _warm_up(
    driver: Driver, graph: Graph, engine: Engine, settings: LoadSettings, warmup: Any
) -> None:
    """On a scheduler of its own, so that it takes no engine, meets no fault and shows nowhere."""
    bench = Driver(Scheduler(1), f"the warm-up on {driver.name}", work)
    bench.enter()
    bare = attrs.evolve(
        settings, max_wait=0, pin=None, timing=None, transfer_in=None, transfer_out=None
    )
    trial = Deployment(
        bench,
        graph,
        engine,
        bare,
        model_id=-1,
        device_id=0,
        seed=0,
        queue_size=1,
        counters=Counters(),
    )
    bench.deployments[trial.scheduled] = trial
    bench.scheduler.move_model(trial.scheduled, ModelState.STARTED)
    bench.move_to(DeviceState.STARTED)
    if isinstance(engine, ExecutorEngine):
        engine.warm_up_with_next_job()
    try:
        for _ in range(engine.copies):
            endpoint = Endpoint(trial) if graph.state is None else Session(trial)
            await endpoint.infer(*_as_inputs(warmup, graph))
    finally:
        bench.halt(DeviceState.CLOSED, "the warm-up was cancelled")
        trial.forget_version()
        await join(bench.tasks)


def _as_inputs(warmup: Any, graph: Graph) -> tuple[Any, ...]:
    """A list may hold the inputs, or the rows or items of the only one."""
    first, *others = graph.input_infos
    if isinstance(warmup, list) and (
        others or [getattr(one, "ndim", None) for one in warmup] == [first.rank]
    ):
        return (warmup,) if first.dtype.hasobject and not others else tuple(warmup)
    return warmup if isinstance(warmup, tuple) else (warmup,)
