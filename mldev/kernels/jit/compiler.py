"""Turns a Python function that writes code into machine code, once for each process."""

import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import llvmlite.binding as llvm

from mldev.kernels.forks import no_fork
from mldev.kernels.gil import offer_gil
from mldev.kernels.jit.cpu import Cpu
from mldev.kernels.jit.value import Value
from mldev.kernels.jit.writer import new_function

Body: TypeAlias = Callable[[Value, Value, Value], None]
"""Writes the code of a function of three int64 values."""

_NB_ARGUMENTS = 3
_FUNCTIONS_IN_A_MODULE = 4  # LLVM takes a millisecond or two to start on each module.

_addresses: dict[tuple[Body, Cpu], int] = {}
_numbers = itertools.count()


def compiled(bodies: Sequence[Body], cpu: Cpu) -> list[int]:
    """The address of the function that each body writes.

    Equal bodies share their code. LLVM works without the GIL.
    """
    known = [_addresses.get((body, cpu), 0) for body in bodies]
    if all(known):
        return known
    with no_fork:  # It also keeps threads apart.
        if new := [body for body in dict.fromkeys(bodies) if (body, cpu) not in _addresses]:
            _compile(new, cpu)
    return [_addresses[body, cpu] for body in bodies]


@functools.cache  # The engine owns the machine code, so it is never dropped.
def _machine_and_engine(cpu: Cpu) -> tuple[Any, Any]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(
        cpu.name, ",".join(sorted(cpu.features)), opt=2, jit=True
    )
    return machine, llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)


def _compile(bodies: Sequence[Body], cpu: Cpu) -> None:
    """While LLVM turns one module into machine code on a thread, Python writes the next."""
    machine, engine = _machine_and_engine(cpu)
    names = {body: f"kernel{next(_numbers)}" for body in bodies}
    texts = (_written(body, name, cpu) for body, name in names.items())
    module_texts = [next(texts)]
    while module_texts:
        engine.add_module(_optimized(module_texts, machine))
        generating = threading.Thread(target=engine.finalize_object, name="mldev-compiler")
        generating.start()
        try:
            module_texts = list(itertools.islice(texts, _FUNCTIONS_IN_A_MODULE))
        finally:
            generating.join()
    for body, name in names.items():
        _addresses[body, cpu] = engine.get_function_address(name)


def _written(body: Body, name: str, cpu: Cpu) -> str:
    with new_function(name, _NB_ARGUMENTS, cpu) as function:
        body(*(Value(argument, "int64") for argument in function.args))
    function.module.triple = ""
    offer_gil()
    return str(function.module)


def _optimized(texts: Sequence[str], machine: Any) -> Any:
    module = llvm.parse_assembly("")
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    for text in texts:
        module.link_in(llvm.parse_assembly(text))
    module.verify()  # This raises, where LLVM's passes would abort the process.
    # Kernels are vectorized and unrolled as they are written, so a few quick passes do.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2)))
    return module
