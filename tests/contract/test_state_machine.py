"""Every public call in random order, against the model of the contract in support/ledger.py.

It uses the public interface alone. For a longer search that also shrinks a failure, set
MLDEV_MACHINE_CASES=5000.
"""

import asyncio
import contextlib
import math
import os

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import precondition

import mldev
from mldev import ErrorCode, StateError
from mldev.faults import Crash, Delay, FailCall, Hang, InjectedCrash
from support.ledger import (
    MAX_BATCHES,
    Spec,
    check_timeline,
)
from support.machine.contract import COUNTERS, is_unfinished, step
from support.machine.data_path import DataPath
from support.machine.draws import (
    bursts,
    fault_rules,
    names,
)


class DeviceMachine(DataPath):
    """Adds faults, lifecycles and the checks at the end."""

    @step(fault=fault_rules)
    def inject(self, fault):
        if not any(fault == other for other in self.rules):
            self.rules.append(fault)
            self.note_faults()
            self.device.inject(fault)

    def note_faults(self):
        self.may_hang |= any(isinstance(rule, Hang) for rule in self.rules)
        self.may_crash |= any(isinstance(rule, Crash) for rule in self.rules)

    @step(name=names)
    def fail_a_control_call(self, name):
        async def fail():
            model, on = self.models[name], self.started[name].on
            if on is not None:
                state, verb = model.state, "stop" if on else "start"
                with self.device.inject(FailCall(verb)), pytest.raises(mldev.MLDevError):
                    await getattr(model, verb)()
                assert model.state is state

        self.spawn(fail)

    @precondition(lambda self: self.rules)
    @step()
    def remove_fault(self):
        self.device.remove_fault(self.rules.pop())

    @contextlib.contextmanager
    def halting(self, *, flush):
        """Around a stop or a reset. Even a draining stop flushes what a hang holds up."""
        task = asyncio.current_task()
        self.halts[task] = flush
        try:
            yield
        finally:
            if ErrorCode.FLUSHED in self.excuses(None):
                self.excuse_all(ErrorCode.FLUSHED)
            del self.halts[task]

    def excuse_all(self, excuse):
        for attempt in [*self.watched, *self.unwatched()]:
            attempt.excuses.add(excuse)

    @step(drain=st.booleans())
    def stop(self, drain):
        async def stop():
            self.counts["control"] += 1
            with self.running.turning(False), self.halting(flush=not drain):
                await self.device.stop(drain=drain)
            if self.may_crash:
                self.running.on = None

        self.spawn(stop)

    @precondition(lambda self: self.running.on is not True)
    @step()
    def start(self):
        async def start():
            self.counts["control"] += 1
            with self.running.turning(True):
                await self.device.start()

        self.spawn(start)

    @step()
    def reset(self):
        self.spawn(self.reset_device)

    @step(burst=bursts)
    def interrupt_a_run(self, burst):
        """Runs are short, so a reset seldom lands in one by chance."""

        async def interrupt():
            await asyncio.sleep(0.0005)
            await self.reset_device()

        self.offer(0, self.attempts_for(0, burst))
        self.spawn(interrupt)

    async def reset_device(self):
        self.counts["control"] += 1
        state = None if self.may_crash else self.running.on
        with self.running.turning(state), self.halting(flush=True):
            await self.device.reset()
            self.excuse_all(ErrorCode.DEVICE_FAULT if self.may_crash else None)
            self.may_hang = self.may_crash = False
            self.note_faults()

    @precondition(lambda self: self.running.on is False)
    @step(size=st.sampled_from([1, 3, 8]), engines=st.integers(1, 3))
    def configure(self, size, engines):
        if self.tasks or not (self.is_private(0) and self.is_private(1)):
            return
        pins = [index for name in self.models for index in self.options[name]["pin"] or ()]
        if any(self.in_flight) or max(pins, default=0) >= engines:
            with pytest.raises(StateError if any(self.in_flight) else mldev.ValidationError):
                self.device.configure(queue_size=size, engines=engines)
            return
        self.device.configure(queue_size=size, engines=engines)
        self.size, self.engines = size, engines
        self.set_up_queues(weight=engines)
        self.device.reset_stats()
        for name in *COUNTERS, "unseen":
            self.counts[name] = 0

    @step(name=names, reload=st.booleans())
    def toggle_model(self, name, reload):
        async def toggle():
            switch, model = self.started[name], self.models[name]
            if switch.on is False and reload:
                with switch.turning(True):
                    await model.unload()
                    await self.deploy(name)
            elif switch.on is False or (switch.on is None and reload):
                with switch.turning(True):
                    if name == "native" and not switch.overlapped:
                        with contextlib.suppress(StateError):
                            await model.update_params(model.params())
                    await model.start()
            else:
                # An op that came while its model was stopped is not that model's work.
                ours = [a for a in self.watched if a.model is model]
                earlier = [a for a in ours if ErrorCode.MODEL_NOT_STARTED not in a.excuses]
                with switch.turning(False), self.halting(flush=False):
                    await model.stop()
                    if not switch.overlapped:
                        assert not any(is_unfinished(a.op) for a in earlier if a in self.watched)

        self.spawn(toggle)

    @step(name=st.sampled_from(["merging", "async", "nested"]))
    def replace_model(self, name):
        async def replace():
            with contextlib.suppress(StateError):
                await self.models[name].replace(self.graph(name))

        self.spawn(replace)

    def teardown(self):
        if self.device is None:
            return
        try:
            if not self.broken:
                self.close()
        finally:
            with (
                contextlib.suppress(Exception),
                asyncio.Runner(loop_factory=lambda: self.loop) as r,
            ):
                r.get_loop()  # Leaving cancels what a failure left behind.

    async def recover(self):
        """Whatever has happened, a reset brings back every engine and every started model."""
        self.counts["unseen"] += 1
        while self.rules:
            self.device.remove_fault(self.rules.pop())
        await self.reset_device()
        await asyncio.sleep(100_000)
        self.counts["control"] += 1
        if self.device.state is not mldev.DeviceState.STARTED:
            await self.device.start()
        self.running.on = True
        for name in [name for name, switch in self.started.items() if switch.on]:
            spec = Spec(name, 1 if name == "stateful" else MAX_BATCHES)
            attempts = [self.attempt(spec, 0) for _ in range(3)]
            calls, start = [a.target.infer(a.x) for a in attempts], self.loop.time()
            with self.device.inject(Delay(100.0)):
                for attempt, outputs in zip(attempts, await asyncio.gather(*calls), strict=True):
                    attempt.judge(None, outputs)
            if name == "native":
                engines = len(self.options[name]["pin"] or range(self.engines))
                assert (self.loop.time() - start) // 100 == math.ceil(3 / min(engines, self.size))

    def close(self):
        self.wait(100_000.0)
        if not self.may_hang and not self.may_crash and not self.running.calls:
            assert not self.infers
            assert not any(is_unfinished(attempt.op) for attempt in self.watched)

        if self.recovers and not self.op_timeout:
            self.loop.run_until_complete(self.recover())

        async def leave():
            self.counts["control"] += 1
            self.running.on = None
            with self.halting(flush=False):
                try:
                    await self.device.__aexit__(None, None, None)
                except InjectedCrash:
                    assert self.may_crash
            self.running.on = False

        self.loop.run_until_complete(leave())
        self.wait(1.0)
        assert not asyncio.all_tasks(self.loop), "a task outlived the device"
        for queue, pair in enumerate(self.device.queue_pairs):
            self.collect(queue, pair.dequeue_burst_nowait(100))
        assert not any(self.in_flight), "ops were lost"
        stats = self.device.stats()
        assert stats.enqueued_count == stats.dequeued_count + stats.dequeue_err_count
        for each in (model.stats() for model in self.models.values()):
            assert each.waiting == each.queued == each.running == each.stuck == 0
        check_timeline(self.device.timeline.events, self.options)


TestDevice = DeviceMachine.TestCase
TestDevice.settings = settings(
    max_examples=int(os.environ.get("MLDEV_MACHINE_CASES", 400)),
    stateful_step_count=40,
    # Shrinking a failure takes minutes.
    phases=list(Phase) if "MLDEV_MACHINE_CASES" in os.environ else [Phase.generate],
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
)
