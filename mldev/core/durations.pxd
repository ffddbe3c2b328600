cimport cython

cdef double MAX_SECONDS
cdef long long UNKNOWN, _LIFETIMES

@cython.final
cdef class Durations:
    cdef readonly bint modelled, overlap
    cdef readonly long long switch
    cdef double _per_unit
    cdef object _label, _draw_seconds, _mean_seconds, _draw_jitter, _recent
    cdef long long[64] _sizes
    cdef double[64] _means
    @cython.locals(seconds=double)
    cpdef long long draw(self, long long nb_batches, long long length)
    @cython.locals(size=cython.longlong, took=cython.longlong, ended=cython.longlong)
    cpdef long long expected(self, long long nb_batches, long long length, long long now)
    cdef bint is_unconfirmed(self, long long now)
    cpdef note(self, long long nb_batches, long long length, long long took, long long ended)
    cdef double _mean(self, long long nb_batches)
    cdef _learn_mean(self, long long nb_batches)
    cdef double _checked(self, object seconds, long long nb_batches)

cdef bint _is_recent(long long took, long long ended, long long now) noexcept
cdef long long _nanoseconds(double seconds)
