cimport cython
from mldev.core.agenda cimport Agenda
from mldev.core.backlog cimport Backlog, Lane
from mldev.core.ledger cimport Ledger
from mldev.core.links cimport Link
from mldev.core.op cimport Op
from mldev.core.runs cimport Engines, EngineState, Run
from mldev.core.stack cimport Stack
from mldev.core.stats cimport Meter

cdef long long NEVER, MAX_CATCH_UP

@cython.final
cdef class Dispatcher:
    cdef readonly object started
    cdef readonly list news
    cdef Agenda _agenda
    cdef Engines _engines
    cdef Backlog _backlog
    cdef Ledger _ledger
    cdef Link _link_out
    cdef Meter _meter
    cdef object _injector, _log
    cdef bint _computes
    cdef list _op_rules, _returning
    cdef Stack _spare
    cdef bint may_start(self) noexcept
    @cython.locals(run=Run)
    cdef bint _may_return(self)
    @cython.locals(run=Run)
    cdef start_runs(self, long long instant, long long now)
    @cython.locals(most=cython.longlong)
    cdef _fill(self, Run run, Lane lane, long long now)
    cdef bint _needs_second_opinion(self, Run run, Lane lane, long long now)
    cdef _drop_late_ops(self, Run run, Lane lane, long long now)
    cdef bint _others_wait(self, Lane lane, long long now)
    cdef Op _too_late(self, Run run, long long now)
    @cython.locals(op=Op, duration=cython.longlong)
    cdef _start(self, Run run, EngineState engine, long long start)
    cdef _occupy(self, Run run, EngineState engine, long long start)
    @cython.locals(op=Op)
    cdef long long _draw_faults(self, Run run)
    @cython.locals(op=Op, began=cython.longlong, took=cython.longlong)
    cdef computed(self, Run run, list ops, object result, long long now)
    cdef raised(self, Run run, Op op, object problem, long long now)
    cdef end_modelled_time(self, Run run, long long now)
    cdef release(self, Run run, long long now)
    cdef long long _end_time(self, Run run, long long now) noexcept
    cdef _deliver(self, Run run, Op op, long long now)
    @cython.locals(run=Run)
    cdef remove(self, Op op, long long now)
    cdef review_claim(self, Run run)
    cdef _settle(self, Run run, long long now)
    cdef _vacate(self, Run run, long long now)
    cdef _unclaim(self, Run run, bint calls)
    cdef lend_engine(self, Run run, long long now)
    cdef want_engine_back(self, Run run)
    @cython.locals(run=Run)
    cdef _return_engines(self, long long now)
    @cython.locals(engine=EngineState)
    cdef abandon_runs(self, long long now, bint free_hung)
