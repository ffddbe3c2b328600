cimport cython
from mldev.core.agenda cimport Agenda
from mldev.core.durations cimport Durations
from mldev.core.ledger cimport Ledger
from mldev.core.op cimport Line, Op
from mldev.core.runs cimport Engines
from mldev.core.stats cimport Meter

cdef long long NEVER, MAX_PRIORITY

@cython.final
cdef class Link(Line):
    cdef readonly object name
    cdef readonly long long carried, busy_time
    cdef bint _is_out
    cdef Agenda _agenda
    cdef Engines _engines
    cdef Ledger _ledger
    cdef Meter _meter
    cdef object _log, _model
    cdef list _by_priority, _lines
    cdef long long _waiting, _started, _sequence
    cdef bint may_start
    @cython.locals(line=Line)
    cdef add(self, Op op)
    @cython.locals(op=Op)
    cdef start(self, long long now)
    @cython.locals(line=Line)
    cdef Op _next(self)
    cdef bint _is_too_late(self, Op op, long long now)
    cdef _carry(self, Op op, long long now)
    cdef Op finish(self, long long now)
