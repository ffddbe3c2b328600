cimport cython

cdef frozenset _CONSTANTS
cdef long long _MOST_MEMBERS, _END, _SAMPLE_BYTES
cdef object _ndarray, _bytes_of

@cython.final
cdef class Imprints:
    cdef list _seen
    cdef object _own
    @cython.locals(members=dict, values=list)
    cdef _take(self, object owner, object item)
    cdef dict _note(self, object owner, object value, bint is_item)

cdef _state(object value)
cdef bint _is_constant(object value) noexcept
@cython.locals(nbytes=cython.longlong, step=cython.longlong)
cpdef _of_array(object value)
