cimport cython
from mldev.core.heap cimport Entry, Heap

cdef long long NEVER

@cython.final
cdef class Agenda:
    cdef Heap _events, _timeouts
    cdef long long _count
    cdef long long next_time(self) noexcept
    cdef add(self, Entry event, long long when)
    cdef add_timeout(self, Entry event, long long when)
    cdef Entry pop(self)
