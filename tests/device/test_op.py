"""`Op` is an ordinary Python class to its users, in the compiled build too."""

import copy
import gc
import inspect
import pydoc
import weakref

import pytest

from mldev import Model, Op, OpStatus
from support.functions import run_all, sample

PARAMETERS = ["model", "inputs", "outputs", "user", "copy", "timeout", "length"]


class Tagged(Op):
    def __init__(self, model, value, *, tag):
        super().__init__(model, sample(value), user=value, timeout=60, length=3)
        self.tag = tag


class Slotted(Tagged):
    __slots__ = ("tag",)


async def test_an_op_has_weak_references_and_the_device_keeps_none(qp, model):
    ops = [Op(model, sample(0), timeout=60), Op(model, "no tensor")]
    alive = weakref.WeakSet(ops)
    await run_all(qp, ops)
    assert len(alive) == 2
    del ops
    assert not alive


async def test_a_cycle_through_an_op_is_collected(model):
    op = Op(model, sample(0))
    op.user, alive = op, weakref.ref(op)
    del op
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("kind", [Tagged, Slotted])
async def test_a_subclass_comes_back_as_it_went_in(qp, model, kind):
    (op,) = await run_all(qp, [kind(model, 4, tag="mine")])
    assert (type(op), op.tag, op.outputs[0].tolist()) == (kind, "mine", [[8, 8]])


async def test_a_copy_is_the_same_request_and_not_in_flight(qp, model):
    buffer = sample(0)
    op = Op(model, sample(4), outputs=[buffer], user=[], timeout=1234.567891234, length=3)
    qp.enqueue_burst_nowait([op])
    twin = copy.copy(op)
    assert (twin.status, twin.enqueued_at) == (OpStatus.NOT_PROCESSED, None)
    assert (twin.timeout, twin.length, twin.user is op.user) == (op.timeout, 3, True)
    await qp.enqueue_burst([twin])
    assert await qp.dequeue_burst(2, min_ops=2) == [op, twin]
    assert twin.outputs[0] is buffer


@pytest.mark.parametrize("kind", [Tagged, Slotted])
async def test_a_copy_of_a_subclass_keeps_its_own_attributes(qp, model, kind):
    (twin,) = await run_all(qp, [copy.copy(kind(model, 4, tag="mine"))])
    assert (type(twin), twin.tag, twin.user, twin.outputs[0].tolist()) == (
        kind,
        "mine",
        4,
        [[8, 8]],
    )


async def test_a_subclass_that_forgets_to_initialize_is_a_wrong_call(qp, model):
    class Careless(Op):
        def __init__(self):
            pass

    with pytest.raises((AttributeError, ValueError)):
        qp.enqueue_burst_nowait([Careless()])
    assert qp.in_flight == 0


async def test_a_dequeued_op_takes_other_inputs(qp, model):
    (op,) = await run_all(qp, [Op(model, sample(1))])
    for inputs in (sample(2),), [sample(3)]:
        op.inputs = inputs
        await run_all(qp, [op])
        assert op.outputs[0].tolist() == (2 * inputs[0]).tolist()


async def test_a_misspelt_attribute_is_refused(model):
    with pytest.raises(AttributeError):
        Op(model, sample(0)).timout = 1


def test_the_signatures_can_be_inspected():
    parameters = inspect.signature(Op).parameters
    assert list(parameters) == PARAMETERS
    assert [parameters[name].default for name in PARAMETERS[2:]] == [None, None, True, None, 1]
    assert "priority" in inspect.signature(Model.infer).parameters
    assert inspect.iscoroutinefunction(Model.infer)


def test_help_describes_the_class_and_its_members():
    text = pydoc.plain(pydoc.render_doc(Op))
    for words in "A request to run a model", "When it was accepted", "length":
        assert words in text
