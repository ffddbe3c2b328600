cimport cython
from mldev.core.op cimport Outlet
from mldev.core.scheduler cimport Scheduler
from mldev.core.stack cimport Stack
from mldev.harness.runners.books cimport Books, Request
from mldev.harness.runners.client cimport Client, Route

cdef long long NEVER
cdef object _STARTED

cdef class VirtualRunner(Client):
    cdef Scheduler _scheduler
    cdef list _outlets, _forms, _timeouts, _spare
    cdef long long _now
    @cython.locals(now=cython.longlong, due=cython.longlong, wake=cython.longlong)
    cpdef object run(self)
    @cython.locals(op=Request, spare=Stack)
    cdef _collect(self, long long now)
    cpdef bint is_open(self)
    @cython.locals(outlet=Outlet)
    cpdef long long room(self, Py_ssize_t queue_pair)
    @cython.locals(outlet=Outlet, spare=Stack, op=Request)
    cpdef enqueue(
        self, Route route, long long count, long long scheduled, long long length, object caller
    )
