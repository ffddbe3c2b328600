cimport cython
from mldev.core.heap cimport Entry, Proxy
from mldev.core.models cimport Form
from mldev.core.queues cimport Queue

cdef long long NEVER, NOT_YET
cdef bint _IS_SOURCE
cdef object SUCCESS, NOT_PROCESSED, ERROR, MAX_LENGTH

cdef class Line
cdef class Outlet

cdef class Op:
    cdef object __weakref__
    cdef public object model, inputs, user
    cdef readonly object status, error
    cdef object _buffers, _data, _targets, _session, _outputs, _next_state, _problem
    cdef Outlet _outlet
    cdef Form _form
    cdef Line _line
    cdef Op _ahead, _behind
    cdef Proxy _expiry
    cdef long long _timeout, _length, _sequence, _index, _deadline, _counted_length, _hold_until
    cdef long long _depth, _enqueued, _ready, _started, _ran, _ended
    cdef bint _copy, _stray, _computed, _dropped
    cdef _request(self, object model, object inputs, object timeout, object length)
    cdef object _arrays(self)
    cdef object _failure(self)
    cdef object _seconds(self, long long ns)
    cdef void _stage(self, Outlet outlet, Form form) noexcept
    cdef void _carry(self, object data, object targets, object session) noexcept
    cdef void _let_go(self) noexcept
    cdef void _unload(self) noexcept
    cdef void _accept(self, long long sequence, long long index, long long now, long long since) noexcept
    cdef _disown(self, object problem)
    cdef void _move_to(self, long long index) noexcept
    cdef Proxy _timeout_event(self)
    cdef void _await_engine(self, long long now, long long counted_length, long long hold_until) noexcept
    cdef void _start(self, long long now) noexcept
    cdef void _keep_result(self, object outputs, object next_state) noexcept
    cdef void _doom(self, object problem) noexcept
    cdef void _fail_with(self, object problem) noexcept
    cdef void _drop(self) noexcept
    cdef void _leave_engine(self, long long now) noexcept
    cdef _end(self, long long now)
    cdef void _forget(self) noexcept

cdef long long _as_timeout(object seconds)
cdef long long _as_length(object length)

cdef class Line(Entry):
    cdef readonly Op first
    cdef readonly long long size
    cdef Op _last
    cdef void append(self, Op op) noexcept
    cdef void remove(self, Op op) noexcept
    cdef bint times_out_within(self, long long duration) noexcept
    @cython.locals(op=Op, ops=list, index=Py_ssize_t)
    cpdef list ops(self)

@cython.final
cdef class Outlet:
    cdef readonly Queue queue
    cdef readonly object listener
    cdef readonly long long ready
    cdef bint has_news, _ordered
    cdef list _ops
    cdef long long _head
    cpdef void stage(self, Op op, Form form, long long length) noexcept
    cpdef void stage_with(self, Op op, Form form, object data, object targets, object session) noexcept
    cpdef void let_go(self, Op op) noexcept
    cdef note_accepted(self, Op op)
    cdef bint note_ended(self, Op op)
    @cython.locals(op=Op)
    cdef Op take(self)
