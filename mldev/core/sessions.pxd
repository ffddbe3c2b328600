cimport cython
from mldev.core.models cimport ScheduledModel
from mldev.core.op cimport Line, Op

@cython.final
cdef class SessionState(Line):
    cdef readonly ScheduledModel model
    cdef readonly long long unfinished
    cdef readonly object value
    cdef readonly bint lost
    cdef Op step
    cdef Op end(self, Op op)
