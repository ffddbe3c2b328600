cimport cython

cdef class Heap

cdef class Entry:
    cdef readonly Heap heap
    cdef readonly long long major, minor
    cdef Entry _child, _sibling, _before
    cpdef void leave(self)

@cython.final
cdef class Proxy(Entry):
    cdef readonly object owner

@cython.final
cdef class Heap:
    cdef readonly Entry first
    cpdef void push(self, Entry entry, long long major, long long minor)

cdef Entry _meld(Entry parent, Entry child)

@cython.locals(pairs=Entry, pair=Entry, root=Entry)
cdef Entry _meld_siblings(Entry entry)
