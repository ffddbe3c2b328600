"""The PreCompiled workload: a function, or another runtime's model."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs

from mldev.descriptors.base import QueueDescriptor, WorkloadInfo
from mldev.tensor import Array, TensorInfo


@attrs.frozen(eq=False)
class PreCompiledQueueDescriptor(QueueDescriptor):
    """Calls `pre_compiled_object`, which is opaque: it has no rules and no known cost."""

    pre_compiled_object: Callable[..., Any] | None = None

    def validate(self, info: WorkloadInfo) -> None:
        """Any inputs and outputs will do."""

    def infer_outputs(self, input_infos: Sequence[TensorInfo]) -> Sequence[TensorInfo]:
        self.refuse("its outputs cannot be inferred; declare them with outputs=[...]")

    def execute(self, *arrays: Array) -> Sequence[Array]:
        if self.pre_compiled_object is None:
            self.refuse("there is no pre_compiled_object to call")
        result = self.pre_compiled_object(*arrays)
        return result if isinstance(result, tuple | list) else [result]
