cimport cython
from mldev.core.models cimport Form, ScheduledModel
from mldev.core.op cimport Op
from mldev.core.runs cimport Run
from mldev.core.scheduler cimport Scheduler
from mldev.device.crew cimport Crew

cdef long long NEVER
cdef object _running_loop, _this_thread, _STARTED, _STOPPING

@cython.final
cdef class Driver:
    cdef readonly Scheduler scheduler
    cdef readonly Crew crew
    cdef readonly object name, loop, now, clock, threads, poller, watchers, tasks
    cdef readonly dict deployments, leases, lenders, on_flush, on_stop
    cdef object _work, _published, _alarm
    cdef unsigned long long _thread_id
    cdef list _cancelled
    cdef dict _drains, _room_waits
    cdef long long _alarm_due, _progress, _holdups
    cdef bint _punctual, _on_loop, _clearing
    cpdef long long enter(self)
    @cython.locals(thread=cython.ulonglong)
    cdef bint _is_on_own_thread(self)
    @cython.locals(now=cython.longlong)
    cpdef long long catch_up(self)
    cdef void note_on_loop(self, bint on_loop) noexcept
    cpdef publish(self)
    @cython.locals(work=object)
    cpdef object pop(self)
    cpdef bint may_compute_next_turn(self)
    cpdef bint accepts_ops(self)
    cpdef cancel_call(self, Op op)
