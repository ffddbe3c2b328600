cimport cython
from mldev.core.op cimport Op

@cython.final
cdef class Request(Op):
    cdef readonly Py_ssize_t stream
    cdef readonly long long scheduled
    cdef readonly object caller
    cpdef void address(self, Py_ssize_t stream, long long scheduled, object caller)

@cython.final
cdef class Books:
    cdef readonly object recorder, meter
    cdef readonly long long origin
    cdef object _progress, _reported, _queue_pairs, _engines, _table, _is_closed
    cdef long long[::1] _cells
    cdef Py_ssize_t _filled, _rows
    cpdef void add(self, Request op, long long now, bint is_right)
