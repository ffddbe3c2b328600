cimport cython

cdef frozenset _CONSTANTS
cdef long long _MOST_MEMBERS, _BYTES_A_MEMBER, _COPIED_BYTES
cdef object _DEFERRED, _END, _ndarray, _bytes_of

@cython.final
cdef class Look:
    cdef object _items
    cdef dict _shared, _owner_of, _described
    cdef list _marks, _nb_members, _undo, _addressed, _below
    cdef bint _is_whole(self, Py_ssize_t owner) except -1
    @cython.locals(level=list, index=Py_ssize_t)
    cdef _descend(self)
    @cython.locals(members=list)
    cdef _describe(self, Py_ssize_t owner, object value, bint is_item)
    cdef _end_value(self, Py_ssize_t owner)
    cdef _defer(self, object owner, object member)
    @cython.locals(members=list)
    cdef list _members(self, Py_ssize_t owner, object value, bint is_item)
    @cython.locals(nbytes=cython.longlong)
    cdef list _of_array(self, Py_ssize_t owner, object value)

cdef bint _is_constant(object value) noexcept
