cimport cython
from mldev.core.heap cimport Entry, Heap
from mldev.core.stats cimport Counters

@cython.final
cdef class Queue(Entry):
    cdef readonly object name
    cdef readonly Counters counters
    cdef readonly long long size, weight, priority, in_flight
    cdef long long turns_taken
    cdef Heap lanes
    cpdef long long room(self) noexcept
