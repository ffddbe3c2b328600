cimport cython
from mldev.core.agenda cimport Agenda
from mldev.core.heap cimport Entry, Heap, Proxy
from mldev.core.models cimport Form, ScheduledModel
from mldev.core.op cimport Line, Op
from mldev.core.queues cimport Queue
from mldev.core.runs cimport Engines, Run

cdef long long NEVER, MAX_PRIORITY
cdef object _STOPPING

cdef class Lane

@cython.final
cdef class Cohort(Entry):
    cdef object __weakref__
    cdef ScheduledModel model
    cdef dict lanes
    cdef Heap company
    cdef list held
    cdef long long key, nb_lanes, nb_batches, length, hold_until, _least_length
    cdef bint hold_is_stale, _alone
    cdef bint merges(self) noexcept
    cdef bint is_full(self, long long nb_batches, long long length) noexcept
    @cython.locals(lane=Lane, op=Op)
    cdef bint is_held(self, long long now)

@cython.final
cdef class Lane(Line):
    cdef Queue queue
    cdef Cohort cohort
    cdef Proxy place
    cdef bint parked

@cython.final
cdef class Backlog:
    cdef Agenda _agenda
    cdef Engines _engines
    cdef Heap _rotation
    cdef long long _tickets
    cdef bint _draining
    cdef dict _held
    cdef list _pinned
    cdef bint may_have_work(self) noexcept
    cdef add(self, Op op, long long now)
    @cython.locals(cohort=Cohort, lane=Lane)
    cdef Lane _find_lane(self, Form form, Queue queue, long long padded, object key)
    @cython.locals(lane=Lane)
    cdef Lane _lane(self, Form form, Queue queue, long long padded)
    cdef long long _hold_until(self, Op op, long long padded, long long now)
    @cython.locals(lane=Lane)
    cdef remove(self, Op op)
    @cython.locals(queue=Queue, lane=Lane)
    cdef Lane next_lane(self, long long now)
    @cython.locals(place=Proxy)
    cdef fill(self, Run run, Lane lane)
    cdef _fill_from(self, Run run, Lane lane)
    cdef fill_apart(self, Run run, Lane lane, long long most)
    cdef void end_turn(self, Queue queue) noexcept
    cdef end_hold(self, Cohort cohort)
    cdef review_holds(self, bint draining)
    cdef note_free_engine(self)
    cdef restore(self, list parked)
    cdef void _move(self, Lane lane, Run run) noexcept
    cdef void _take_out(self, Op op, Lane lane) noexcept
    cdef _reposition(self, Lane lane)
    cdef void _offer(self, Lane lane, bint has_turn) noexcept
    cdef void _withhold(self, Lane lane) noexcept
    cdef _park(self, Lane lane, list parked)
    cdef _unpark(self, Lane lane, bint has_turn)
    cdef long long _ticket(self) noexcept
