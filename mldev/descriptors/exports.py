"""The public names of `mldev.descriptors`."""

from mldev.descriptors.activations import (
    ActivationQueueDescriptor,
    L2NormalizationQueueDescriptor,
    LogSoftmaxQueueDescriptor,
    PreluQueueDescriptor,
    SoftmaxQueueDescriptor,
)
from mldev.descriptors.base import Cost, QueueDescriptor, WorkloadInfo
from mldev.descriptors.blocks import (
    BatchToSpaceNdQueueDescriptor,
    DepthToSpaceQueueDescriptor,
    PadQueueDescriptor,
    SpaceToBatchNdQueueDescriptor,
    SpaceToDepthQueueDescriptor,
)
from mldev.descriptors.concat import ConcatQueueDescriptor
from mldev.descriptors.convolution import (
    Convolution2dQueueDescriptor,
    DepthwiseConvolution2dQueueDescriptor,
    TransposeConvolution2dQueueDescriptor,
)
from mldev.descriptors.debug import DebugQueueDescriptor
from mldev.descriptors.detection import DetectionPostProcessQueueDescriptor
from mldev.descriptors.elementwise import (
    AdditionQueueDescriptor,
    AddNQueueDescriptor,
    ComparisonQueueDescriptor,
    DivisionQueueDescriptor,
    ElementwiseBinaryQueueDescriptor,
    ElementwiseUnaryQueueDescriptor,
    LogicalBinaryQueueDescriptor,
    MaximumQueueDescriptor,
    MinimumQueueDescriptor,
    MultiplicationQueueDescriptor,
    SelectQueueDescriptor,
    SubtractionQueueDescriptor,
)
from mldev.descriptors.indexing import (
    EmbeddingLookupQueueDescriptor,
    GatherNdQueueDescriptor,
    GatherQueueDescriptor,
    OneHotQueueDescriptor,
)
from mldev.descriptors.matmul import BatchMatMulQueueDescriptor, FullyConnectedQueueDescriptor
from mldev.descriptors.memcopy import (
    InputQueueDescriptor,
    MemCopyQueueDescriptor,
    OutputQueueDescriptor,
)
from mldev.descriptors.pooling import Pooling2dQueueDescriptor
from mldev.descriptors.precompiled import PreCompiledQueueDescriptor
from mldev.descriptors.quantization import (
    CastQueueDescriptor,
    DequantizeQueueDescriptor,
    QuantizeQueueDescriptor,
)
from mldev.descriptors.recurrent import (
    SvdfQueueDescriptor,
    UnidirectionalSequenceLstmQueueDescriptor,
)
from mldev.descriptors.reductions import (
    ArgMinMaxQueueDescriptor,
    CumulativeSumQueueDescriptor,
    MeanQueueDescriptor,
    ReduceQueueDescriptor,
    TopKQueueDescriptor,
)
from mldev.descriptors.resize import ResizeQueueDescriptor
from mldev.descriptors.shapes import (
    BroadcastToQueueDescriptor,
    ConstantQueueDescriptor,
    ExpandDimsQueueDescriptor,
    RangeQueueDescriptor,
    ReshapeQueueDescriptor,
    ReverseV2QueueDescriptor,
    SqueezeQueueDescriptor,
    TileQueueDescriptor,
    TransposeQueueDescriptor,
)
from mldev.descriptors.slices import (
    SliceQueueDescriptor,
    SplitterQueueDescriptor,
    StackQueueDescriptor,
    StridedSliceQueueDescriptor,
)
from mldev.descriptors.spectra import ComplexPartQueueDescriptor, Rfft2dQueueDescriptor
from mldev.tensor import TensorInfo

__all__ = [
    "ActivationQueueDescriptor",
    "AddNQueueDescriptor",
    "AdditionQueueDescriptor",
    "ArgMinMaxQueueDescriptor",
    "BatchMatMulQueueDescriptor",
    "BatchToSpaceNdQueueDescriptor",
    "BroadcastToQueueDescriptor",
    "CastQueueDescriptor",
    "ComparisonQueueDescriptor",
    "ComplexPartQueueDescriptor",
    "ConcatQueueDescriptor",
    "ConstantQueueDescriptor",
    "Convolution2dQueueDescriptor",
    "Cost",
    "CumulativeSumQueueDescriptor",
    "DebugQueueDescriptor",
    "DepthToSpaceQueueDescriptor",
    "DepthwiseConvolution2dQueueDescriptor",
    "DequantizeQueueDescriptor",
    "DetectionPostProcessQueueDescriptor",
    "DivisionQueueDescriptor",
    "ElementwiseBinaryQueueDescriptor",
    "ElementwiseUnaryQueueDescriptor",
    "EmbeddingLookupQueueDescriptor",
    "ExpandDimsQueueDescriptor",
    "FullyConnectedQueueDescriptor",
    "GatherNdQueueDescriptor",
    "GatherQueueDescriptor",
    "InputQueueDescriptor",
    "L2NormalizationQueueDescriptor",
    "LogSoftmaxQueueDescriptor",
    "LogicalBinaryQueueDescriptor",
    "MaximumQueueDescriptor",
    "MeanQueueDescriptor",
    "MemCopyQueueDescriptor",
    "MinimumQueueDescriptor",
    "MultiplicationQueueDescriptor",
    "OneHotQueueDescriptor",
    "OutputQueueDescriptor",
    "PadQueueDescriptor",
    "Pooling2dQueueDescriptor",
    "PreCompiledQueueDescriptor",
    "PreluQueueDescriptor",
    "QuantizeQueueDescriptor",
    "QueueDescriptor",
    "RangeQueueDescriptor",
    "ReduceQueueDescriptor",
    "ReshapeQueueDescriptor",
    "ResizeQueueDescriptor",
    "ReverseV2QueueDescriptor",
    "Rfft2dQueueDescriptor",
    "SelectQueueDescriptor",
    "SliceQueueDescriptor",
    "SoftmaxQueueDescriptor",
    "SpaceToBatchNdQueueDescriptor",
    "SpaceToDepthQueueDescriptor",
    "SplitterQueueDescriptor",
    "SqueezeQueueDescriptor",
    "StackQueueDescriptor",
    "StridedSliceQueueDescriptor",
    "SubtractionQueueDescriptor",
    "SvdfQueueDescriptor",
    "TensorInfo",
    "TileQueueDescriptor",
    "TopKQueueDescriptor",
    "TransposeConvolution2dQueueDescriptor",
    "TransposeQueueDescriptor",
    "UnidirectionalSequenceLstmQueueDescriptor",
    "WorkloadInfo",
]
