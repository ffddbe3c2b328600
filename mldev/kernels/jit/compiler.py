"""Turns a Python function that writes code into machine code, once for each process."""

import functools
import itertools
import os
import threading
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm

from mldev.kernels.gil import offer_gil
from mldev.kernels.jit.cpu import Cpu
from mldev.kernels.jit.value import Value
from mldev.kernels.jit.writer import new_function

_NB_ARGUMENTS = 3

_addresses: dict[tuple[Callable[..., None], Cpu], int] = {}
_numbers = itertools.count()
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    # A child must not inherit LLVM in the middle of another thread's work.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def compiled(body: Callable[..., None], cpu: Cpu) -> int:
    """The address of the function of three int64 values that `body` writes.

    Equal bodies share their code. LLVM works without the GIL.
    """
    key = body, cpu
    if key not in _addresses:
        with _lock:
            if key not in _addresses:
                _addresses[key] = _compile(body, cpu, f"kernel{next(_numbers)}")
    return _addresses[key]


@functools.cache  # The engine owns the machine code, so it is never dropped.
def _machine_and_engine(cpu: Cpu) -> tuple[Any, Any]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(
        cpu.name, ",".join(sorted(cpu.features)), opt=2, jit=True
    )
    return machine, llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)


def _compile(body: Callable[..., None], cpu: Cpu, name: str) -> int:
    machine, engine = _machine_and_engine(cpu)
    with new_function(name, _NB_ARGUMENTS, cpu) as function:
        body(*(Value(argument, "int64") for argument in function.args))
    offer_gil()
    written = function.module
    written.triple, written.data_layout = machine.triple, str(machine.target_data)
    module = llvm.parse_assembly(str(written))
    module.verify()  # This raises, where LLVM's passes would abort the process.
    # Kernels are vectorized and unrolled as they are written, so a few quick passes do.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2)))
    engine.add_module(module)
    address: int = engine.get_function_address(name)
    return address
