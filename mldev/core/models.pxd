cimport cython
from mldev.core.durations cimport Durations
from mldev.core.heap cimport Heap
from mldev.core.stats cimport ModelCounts

cdef long long _CHAIN_NS, _MAX_CHAIN

@cython.final
cdef class ScheduledModel:
    cdef object __weakref__
    cdef readonly object state, rules, name, cohorts
    cdef readonly ModelCounts counts
    cdef readonly long long unfinished, running, stuck, claims
    cdef readonly long long min_batches, max_batches, max_wait, max_total_length
    cdef readonly bint merge, stateful, revocable, exclusive, chains
    cdef readonly tuple buckets, pin
    cdef readonly Durations run_time, transfer_in, transfer_out
    cdef const long long[::1] _bounds
    cdef list claim_waiters
    cdef Heap warm_engines
    @cython.locals(low=Py_ssize_t, high=Py_ssize_t)
    cpdef long long padded(self, long long length)

@cython.final
cdef class Form:
    cdef readonly ScheduledModel model
    cdef readonly object tensors, problem, shapes, merge_key
    cdef readonly long long nbytes, nb_batches, chain
    cdef readonly bint valid
    cdef dict cohorts
    cdef list recent_lanes
    cdef note_time(self, long long took)
