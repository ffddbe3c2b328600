cimport cython
from mldev.harness.runners.books cimport Books, Request

@cython.final
cdef class Route:
    cdef readonly Py_ssize_t stream, queue_pair, burst

cdef class Client:
    cdef readonly Books books
    cdef readonly list routes
    cdef readonly long long next_arrival
    cdef object _loops, _chunks, _lateness
    cdef long long _next_wake
    cdef bint _has_loops
    cdef const long long[::1] _times, _wakes, _streams, _lengths
    cdef Py_ssize_t _next
    cpdef bint is_open(self)
    cpdef long long room(self, Py_ssize_t queue_pair)
    cpdef enqueue(
        self, Route route, long long count, long long scheduled, long long length, object caller
    )
    cpdef long long next_time(self)
    cpdef receive(self, Request op, long long now, bint is_right)
    @cython.locals(route=Route)
    cpdef send_due(self, long long now, long long most)
    cdef _send(self, Route route, long long scheduled, long long length, object caller)
    cdef _pass_arrival(self)
