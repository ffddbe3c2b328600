cimport cython

@cython.final
cdef class Stack:
    cdef readonly Py_ssize_t size
    cdef list _items
    cdef push(self, object item)
    cdef object pop(self)
    cdef replace(self, Py_ssize_t index, object item)
    cdef list items(self)
