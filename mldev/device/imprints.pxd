cimport cython

cdef frozenset _CONSTANTS
cdef long long _OWN_BUDGET, _SHARED_BUDGET, _OBJECT_COST, _BYTES_A_COST, _COPIED_BYTES
cdef object _DEFERRED, _NOTHING, _END, _ndarray, _bytes_of

@cython.final
cdef class Look:
    cdef object _items
    cdef Py_ssize_t _common
    cdef dict _obstacles, _owner_of, _place_of
    cdef list _marks, _spent, _undo, _below
    cdef set _sharers
    @cython.locals(level=list, index=Py_ssize_t, holder=Py_ssize_t, owner=Py_ssize_t)
    cdef _descend(self)
    cdef _add_mark(self, Py_ssize_t owner, object mark)
    @cython.locals(members=list)
    cdef _describe(self, Py_ssize_t owner, object value, bint is_item)
    @cython.locals(spent=cython.longlong)
    cdef bint _spend(self, Py_ssize_t owner, long long cost) except -1
    cdef _defer(self, object holder, object member)
    @cython.locals(members=list)
    cdef list _members(self, Py_ssize_t owner, object value, bint is_item)
    @cython.locals(nbytes=cython.longlong)
    cdef list _of_array(self, Py_ssize_t owner, object value)

cdef bint _is_constant(object value) noexcept
