cimport cython

cdef frozenset _CONSTANTS
cdef long long _MOST_MEMBERS, _MOST_ARRAY_BYTES, _COPIED_BYTES
cdef object _FURTHER_ON, _ndarray, _bytes_of

@cython.final
cdef class Imprint:
    cdef readonly list marks, undo, kept
    cdef readonly bint is_whole
    cdef long long nb_members, array_bytes

@cython.final
cdef class Look:
    cdef object _items
    cdef dict _shared, _owner_of, _described
    cdef list _below
    cdef readonly list _imprints
    @cython.locals(imprint=Imprint)
    cdef _start(self, object items)
    @cython.locals(imprint=Imprint, level=list, index=Py_ssize_t)
    cdef _descend(self)
    @cython.locals(members=list)
    cdef _describe(self, Imprint imprint, object value, bint is_item)
    cdef _put_below(self, Imprint imprint, object member)

cdef bint _is_constant(object value) noexcept
@cython.locals(members=list)
cdef list _members(Imprint imprint, object value, bint is_item)
@cython.locals(nbytes=cython.longlong, members=list)
cdef list _of_array(Imprint imprint, object value)
