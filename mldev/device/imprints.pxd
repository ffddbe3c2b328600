cimport cython

cdef frozenset _CONSTANTS
cdef long long _MOST_MEMBERS, _MOST_ARRAY_BYTES, _COPIED_BYTES
cdef object _SHARED, _ndarray, _bytes_of

@cython.final
cdef class Imprints:
    cdef list _members, _seen
    cdef dict _owner_of, _sizes
    cdef object _by_owner
    cdef long long _nb_items
    cdef list _descend(self, list level)
    cdef _note(self, object owner, object value, list below)
    cdef _keep(self, object owner, list members, list below)

cdef _state(object value)
cdef bint _is_constant(object value) noexcept
cpdef _of_container(object container, object value)
@cython.locals(nbytes=cython.longlong)
cpdef _of_array(object value)
