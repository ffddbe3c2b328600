cimport cython

@cython.final
cdef class Counters:
    cdef readonly long long enqueued, succeeded, refused, failed

@cython.final
cdef class Tally:
    cdef readonly object bounds
    cdef readonly double total
    cdef long long _limits[24]
    cdef long long _counts[24]
    cdef int _latest
    cpdef void add(self, long long value) noexcept

@cython.final
cdef class ModelCounts:
    cdef readonly long long succeeded, dropped
    cdef readonly object failed
    cdef readonly Tally queue_wait, run_time, batch_size
    cdef long long _runs, _batches, _ops, _timed_ops, _min_latency, _max_latency
    cdef double _total_latency
    cdef void add_run(self, long long nb_batches, long long took) noexcept
    cdef void add_success(self, long long engine_time) noexcept
    cpdef add_failure(self, object code, bint dropped)

@cython.final
cdef class Meter:
    cdef readonly long long engine_time[1024]
    cdef readonly long long link_time[2]
    cdef readonly dict run_sizes
    cdef readonly set hung
    cdef long long _start, _end
    cdef object _model
    cdef list _sizes
    cdef add_run(self, object model, Py_ssize_t nb_batches, long long started)
    cdef void add_engine_time(self, int engine, long long start, long long end) noexcept
    cdef void add_link_time(self, int is_out, long long start, long long end) noexcept
    cdef long long _measured(self, long long start, long long end) noexcept
