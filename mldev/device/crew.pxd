cimport cython

@cython.final
cdef class Crew:
    cdef readonly list workers
    cdef object _loop, _start_worker, _crash
    cdef list _idle
    cdef readonly long long waking
    cdef bint _active
    cpdef wake(self, long long wanted)
