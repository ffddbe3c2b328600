import threading
from types import SimpleNamespace

from mldev.clock.alarm import Alarm

RINGS = 300_000


def test_a_punctual_alarm_rings_however_little_time_is_left():
    """A wait whose time passed just as it began used to last for ever, once in some thousands."""
    rings, finished = [], threading.Event()

    def ring():
        rings.append(None)
        if len(rings) < RINGS:
            alarm.set(1, punctual=True)
        else:
            finished.set()

    loop = SimpleNamespace(call_soon_threadsafe=lambda callback: callback())
    alarm = Alarm(SimpleNamespace(loop=loop, virtual=None, now=lambda: 0), ring)
    alarm.set(1, punctual=True)
    finished.wait(60)
    alarm.cancel()
    assert len(rings) == RINGS
