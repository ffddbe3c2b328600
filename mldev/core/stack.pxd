cimport cython

@cython.final
cdef class Stack:
    cdef readonly Py_ssize_t size
    cdef list _items
    cdef void push(self, object item)
    cdef object pop(self)
    cdef void replace(self, Py_ssize_t index, object item)
    cdef list items(self)
