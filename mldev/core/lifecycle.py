"""The lifecycles of devices and models, as tables of state and call."""

import enum
from errno import EBUSY, EINVAL
from typing import TypeVar

from mldev.errors import StateError


class DeviceState(enum.Enum):
    """Where a device is in its life. It is FAULTED from a worker's crash until `reset()`."""

    STOPPED = "stopped"
    STARTED = "started"
    STOPPING = "stopping"
    FAULTED = "faulted"
    CLOSED = "closed"


class ModelState(enum.Enum):
    """Where a model is in its life. Only a STARTED one takes new ops. A stopped one is LOADED."""

    LOADED = "loaded"
    STARTED = "started"
    STOPPING = "stopping"
    UPDATING = "updating"
    UNLOADED = "unloaded"


RUNNING = (DeviceState.STARTED, DeviceState.STOPPING)

_D, _M = DeviceState, ModelState
_OPEN: dict[DeviceState, DeviceState] = {state: state for state in _D if state is not _D.CLOSED}
_LOADED: dict[ModelState, ModelState] = {state: state for state in _M if state is not _M.UNLOADED}

# Call -> state -> next state. A missing state is a refusal.
DEVICE_CALLS: dict[str, dict[DeviceState, DeviceState]] = {
    "configure": {_D.STOPPED: _D.STOPPED},
    "setup_queue_pair": {_D.STOPPED: _D.STOPPED},
    "start": {_D.STOPPED: _D.STARTED},
    "stop": {_D.STARTED: _D.STOPPING, _D.STOPPING: _D.STOPPING, _D.FAULTED: _D.FAULTED},
    "reset": {
        _D.STOPPED: _D.STOPPED,
        _D.STARTED: _D.STARTED,
        _D.STOPPING: _D.STOPPED,
        _D.FAULTED: _D.STARTED,
    },
    "close": {_D.STOPPED: _D.CLOSED, _D.FAULTED: _D.CLOSED, _D.CLOSED: _D.CLOSED},
    "wait for ops": {_D.STARTED: _D.STARTED, _D.STOPPING: _D.STOPPING},
    "load": _OPEN,
    "inject": _OPEN,
    "selftest": {_D.STOPPED: _D.STOPPED, _D.STARTED: _D.STARTED},
}

# As in DPDK, starting a started model and stopping a stopped one are not errors.
MODEL_CALLS: dict[str, dict[ModelState, ModelState]] = {
    "start": {_M.LOADED: _M.STARTED, _M.STARTED: _M.STARTED},
    "stop": {_M.LOADED: _M.LOADED, _M.STARTED: _M.STOPPING, _M.STOPPING: _M.STOPPING},
    "unload": {_M.LOADED: _M.UNLOADED},
    "update_params": {_M.LOADED: _M.UPDATING},
    "replace": {state: state for state in (_M.LOADED, _M.STARTED, _M.STOPPING)},
    "read": _LOADED,
    "session": _LOADED,
}

_State = TypeVar("_State", DeviceState, ModelState)


def next_state(
    table: dict[str, dict[_State, _State]], state: _State, call: str, subject: str
) -> _State:
    """The state after `call`, or a `StateError` with DPDK's errno."""
    if state in table[call]:
        return table[call][state]
    raise refusal(state, call, subject)


def refusal(state: DeviceState | ModelState, call: str, subject: str) -> StateError:
    # DPDK forgets a closed device and an unloaded model, so their ids are invalid.
    gone = state in (_D.CLOSED, _M.UNLOADED)
    hint = "; reset() recovers it" if state is _D.FAULTED else ""
    if state is _D.STOPPED and call == "enqueue":
        hint = "; start() or `async with` starts it"
    return StateError(
        f"cannot {call}: {subject} is {state.value}{hint}", errno=EINVAL if gone else EBUSY
    )
