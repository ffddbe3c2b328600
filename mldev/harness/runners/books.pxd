cimport cython
from mldev.core.op cimport Op

@cython.final
cdef class Request(Op):
    cdef readonly Py_ssize_t stream
    cdef readonly long long scheduled
    cdef readonly object caller
    cpdef address(self, Py_ssize_t stream, long long scheduled, object caller)

@cython.final
cdef class Page:
    cdef readonly Py_ssize_t queue_pair, filled, rows
    cdef object _table
    cdef long long[::1] _cells
    cdef add(self, Request op, long long origin, long long now, bint is_right)

@cython.final
cdef class Books:
    cdef readonly object recorder, meter
    cdef readonly long long origin
    cdef object _progress, _reported, _engines, _is_closed
    cdef list _pages, _page_of
    @cython.locals(page=Page)
    cpdef add(self, Request op, long long now, bint is_right)
