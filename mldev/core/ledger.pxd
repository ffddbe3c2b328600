cimport cython
from mldev.core.models cimport ScheduledModel
from mldev.core.op cimport Line, Op, Outlet
from mldev.core.queues cimport Queue
from mldev.core.sessions cimport SessionState
from mldev.core.stack cimport Stack

cdef object _STARTED, _STOPPING

@cython.final
cdef class Ledger:
    cdef readonly long long accepted, model_stops
    cdef Line next_steps
    cdef object _log, _on_failure
    cdef Stack _unfinished
    cdef readonly Stack news
    cpdef long long count_unfinished(self) noexcept
    cpdef long long count_ended(self) noexcept
    @cython.locals(op=Op)
    cpdef list unfinished(self, ScheduledModel model=*)
    @cython.locals(op=Op)
    cpdef bint holds_any(self, Queue queue, set models)
    @cython.locals(session=SessionState)
    cdef accept(self, Op op, long long now, long long since)
    @cython.locals(session=SessionState, last=Op)
    cdef end(self, Op op, long long now)
    cdef fail(self, Op op, long long now, object problem)
    cdef void settle_stop(self, ScheduledModel model) noexcept
    @cython.locals(outlet=Outlet)
    cpdef Outlet pop_news(self)
    cpdef list collect(self, Outlet outlet, long long max_ops, long long now, bint keep)
    cdef Op collect_one(self, Outlet outlet, long long now, bint keep)
    cdef note_depth(self, Queue queue, long long now)

cpdef long long _sequence_of(Op op)
cpdef list in_order(list ops)
cdef object _event_of(Op op, long long collected)
