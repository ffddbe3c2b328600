"""A workload whose shape operands come with the data."""

import functools
from collections.abc import Sequence

import attrs
import numpy as np

from mldev.descriptors.base import Kernel, WorkloadInfo
from mldev.descriptors.rules import BuiltinQueueDescriptor
from mldev.descriptors.typed import TypedQueueDescriptor
from mldev.errors import ValidationError
from mldev.kernels.elementwise import INDEX
from mldev.tensor import Array, TensorInfo

_KEPT_KERNELS = 32


@attrs.frozen(eq=False)
class DeferredQueueDescriptor(BuiltinQueueDescriptor):
    """Runs `template` with the fields named in `operands` taken from the last inputs.

    The `declared` outputs stand: a sample whose values give other shapes raises.
    """

    template: TypedQueueDescriptor
    operands: tuple[str, ...]
    declared: tuple[TensorInfo, ...]

    def infer_outputs(self, input_infos: Sequence[TensorInfo]) -> Sequence[TensorInfo]:
        return self.declared

    def _without_operands(self, info: WorkloadInfo) -> WorkloadInfo:
        count = len(info.input_infos) - len(self.operands)
        return WorkloadInfo(info.input_infos[:count], info.output_infos, info.constants[:count])

    def validate(self, info: WorkloadInfo) -> None:
        self.validate_inferred_outputs(info)
        data = self._without_operands(info)
        self.template.validate_num_inputs(data, self.template.nb_inputs)
        self.template.validate_types(data)
        operands = info.input_infos[len(data.input_infos) :]
        for name, tensor in zip(self.operands, operands, strict=True):
            self.validate_data_types(tensor, INDEX, name)

    def prepare(self, info: WorkloadInfo) -> Kernel:
        data = self._without_operands(info)
        count = len(data.input_infos)

        @functools.lru_cache(_KEPT_KERNELS)
        def kernel_for(*values: tuple[int, ...]) -> Kernel:
            given = dict(zip(self.operands, values, strict=True))
            try:
                descriptor = attrs.evolve(self.template, **given)  # type: ignore[arg-type]
                descriptor.validate(data)
            except ValidationError as error:
                shapes = " and ".join(str(tensor.shape) for tensor in self.declared)
                raise ValidationError(
                    f"the operands {given} disagree with the declared output {shapes}: {error}"
                ) from error
            return descriptor.prepare(data)

        def run_sample(*arrays: Array) -> Sequence[Array]:
            return kernel_for(*(tuple(x.ravel().tolist()) for x in arrays[count:]))(*arrays[:count])

        def run(*arrays: Array) -> Sequence[Array]:
            if all((x == x[:1]).all() for x in arrays[count:]):
                return run_sample(*arrays[:count], *(x[:1] for x in arrays[count:]))
            results = [
                run_sample(*(x[i : i + 1] if len(x) > 1 else x for x in arrays))
                for i in range(max(map(len, arrays)))
            ]
            return [np.concatenate(column) for column in zip(*results, strict=True)]

        def run_all(*arrays: Array) -> Sequence[Array]:
            # Constant data with equal operands gives one result for all the samples.
            samples = max(map(len, arrays))
            return [y if len(y) == samples else y.repeat(samples, 0) for y in run(*arrays)]

        return run_all
