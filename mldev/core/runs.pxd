cimport cython
from mldev.core.heap cimport Entry, Heap, Proxy
from mldev.core.models cimport ScheduledModel
from mldev.core.op cimport Line, Op

cdef long long NEVER

cdef class EngineState

@cython.final
cdef class Run(Line):
    cdef readonly EngineState engine
    cdef readonly ScheduledModel model
    cdef readonly long long nb_batches, length, nb_ops, started, due
    cdef readonly bint chained, computing, lending, abandoned
    cdef long long held_since, switch, took, ready
    cdef bint claims_calls, claims_time, has_deadlines
    cdef object rules
    cdef dict corrupted
    cdef void begin_filling(self, ScheduledModel model) noexcept
    cdef bint has_room_for(self, Op op) noexcept
    cdef void add(self, Op op) noexcept
    cdef void take_back(self, Op op) noexcept
    @cython.locals(op=Op)
    cpdef list remaining(self, list ops)
    @cython.locals(op=Op, total=cython.longlong)
    cpdef object job(self, list ops)

@cython.locals(op=Op)
cpdef set obstacles(list ops)

@cython.final
cdef class EngineState(Entry):
    cdef readonly int index
    cdef readonly Run run
    cdef readonly ScheduledModel last_model
    cdef readonly bint hung
    cdef Proxy warmth
    cdef long long switch_time(self, ScheduledModel model) noexcept

@cython.final
cdef class Engines:
    cdef readonly list all
    cdef readonly long long hangs, loans
    cdef Heap _idle
    cdef bint any_idle(self) noexcept
    @cython.locals(warm=Proxy, engine=EngineState, chosen=EngineState, index=Py_ssize_t)
    cpdef EngineState choose(self, ScheduledModel model)
    cdef void hold(self, EngineState engine, Run run) noexcept
    cdef void free(self, EngineState engine) noexcept
    cdef void _leave_idle(self, EngineState engine) noexcept
