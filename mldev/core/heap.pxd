cimport cython

cdef long long NEVER

cdef class Heap

cdef class Entry:
    cdef readonly Heap heap
    cdef readonly long long major, minor
    cdef Entry _child, _sibling, _before
    cdef void leave(self) noexcept

@cython.final
cdef class Proxy(Entry):
    cdef object owner

@cython.final
cdef class Heap:
    cdef readonly Entry first
    cdef readonly long long lowest
    cdef Entry _newest
    cpdef void push(self, Entry entry, long long major, long long minor) noexcept
    cpdef void remove(self, Entry entry) noexcept

cdef void _cut_out(Entry entry) noexcept
cdef bint _is_lower(Entry one, Entry other) noexcept
cdef Entry _meld(Entry one, Entry other)
cdef Entry _adopt(Entry parent, Entry child)
cdef Entry _meld_children(Entry parent)
cdef Entry _pop_pair(Entry parent)
cdef Entry _pop_child(Entry parent)
