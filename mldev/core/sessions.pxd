cimport cython
from mldev.core.models cimport ScheduledModel
from mldev.core.op cimport Line, Op

@cython.final
cdef class SessionState(Line):
    cdef readonly ScheduledModel model
    cdef readonly long long unfinished
    cdef readonly object value
    cdef readonly bint lost
    cdef long long resets, changes
    cdef readonly Op step
    cpdef give_up(self, Op op, tuple mark)
    cdef Op end(self, Op op)
