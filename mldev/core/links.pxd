cimport cython
from mldev.core.agenda cimport Agenda
from mldev.core.durations cimport Durations
from mldev.core.heap cimport Heap
from mldev.core.ledger cimport Ledger
from mldev.core.op cimport Line, Op
from mldev.core.stats cimport Meter

cdef long long NEVER

cdef long long MAX_PRIORITY

@cython.final
cdef class Link(Line):
    cdef readonly object name
    cdef readonly long long carried, busy_time
    cdef int _direction
    cdef Agenda _agenda
    cdef Ledger _ledger
    cdef Meter _meter
    cdef object _log, _model
    cdef list _lines
    cdef Heap _waiting
    cdef long long _started, _sequence
    cdef bint may_start(self) noexcept
    @cython.locals(line=Line)
    cdef void add(self, Op op)
    @cython.locals(line=Line)
    cdef void start(self, long long now)
    @cython.locals(line=Line)
    cdef bint _others_wait(self)
    cdef bint _is_too_late(self, Op op, long long now)
    cdef void _carry(self, Op op, long long now)
    cdef Op finish(self, long long now)
    cdef Durations _durations(self, Op op)
