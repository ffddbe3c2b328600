# The public names. Type checkers read this file, and so does `__init__.py`.

from .activations import ActivationQueueDescriptor as ActivationQueueDescriptor
from .activations import L2NormalizationQueueDescriptor as L2NormalizationQueueDescriptor
from .activations import LogSoftmaxQueueDescriptor as LogSoftmaxQueueDescriptor
from .activations import PreluQueueDescriptor as PreluQueueDescriptor
from .activations import SoftmaxQueueDescriptor as SoftmaxQueueDescriptor
from .base import Cost as Cost
from .base import QueueDescriptor as QueueDescriptor
from .base import WorkloadInfo as WorkloadInfo
from .blocks import BatchToSpaceNdQueueDescriptor as BatchToSpaceNdQueueDescriptor
from .blocks import DepthToSpaceQueueDescriptor as DepthToSpaceQueueDescriptor
from .blocks import PadQueueDescriptor as PadQueueDescriptor
from .blocks import SpaceToBatchNdQueueDescriptor as SpaceToBatchNdQueueDescriptor
from .blocks import SpaceToDepthQueueDescriptor as SpaceToDepthQueueDescriptor
from .concat import ConcatQueueDescriptor as ConcatQueueDescriptor
from .convolution import Convolution2dQueueDescriptor as Convolution2dQueueDescriptor
from .convolution import (
    DepthwiseConvolution2dQueueDescriptor as DepthwiseConvolution2dQueueDescriptor,
)
from .convolution import (
    TransposeConvolution2dQueueDescriptor as TransposeConvolution2dQueueDescriptor,
)
from .debug import DebugQueueDescriptor as DebugQueueDescriptor
from .detection import DetectionPostProcessQueueDescriptor as DetectionPostProcessQueueDescriptor
from .elementwise import AdditionQueueDescriptor as AdditionQueueDescriptor
from .elementwise import AddNQueueDescriptor as AddNQueueDescriptor
from .elementwise import ComparisonQueueDescriptor as ComparisonQueueDescriptor
from .elementwise import DivisionQueueDescriptor as DivisionQueueDescriptor
from .elementwise import ElementwiseBinaryQueueDescriptor as ElementwiseBinaryQueueDescriptor
from .elementwise import ElementwiseUnaryQueueDescriptor as ElementwiseUnaryQueueDescriptor
from .elementwise import LogicalBinaryQueueDescriptor as LogicalBinaryQueueDescriptor
from .elementwise import MaximumQueueDescriptor as MaximumQueueDescriptor
from .elementwise import MinimumQueueDescriptor as MinimumQueueDescriptor
from .elementwise import MultiplicationQueueDescriptor as MultiplicationQueueDescriptor
from .elementwise import SelectQueueDescriptor as SelectQueueDescriptor
from .elementwise import SubtractionQueueDescriptor as SubtractionQueueDescriptor
from .indexing import EmbeddingLookupQueueDescriptor as EmbeddingLookupQueueDescriptor
from .indexing import GatherNdQueueDescriptor as GatherNdQueueDescriptor
from .indexing import GatherQueueDescriptor as GatherQueueDescriptor
from .indexing import OneHotQueueDescriptor as OneHotQueueDescriptor
from .matmul import BatchMatMulQueueDescriptor as BatchMatMulQueueDescriptor
from .matmul import FullyConnectedQueueDescriptor as FullyConnectedQueueDescriptor
from .memcopy import InputQueueDescriptor as InputQueueDescriptor
from .memcopy import MemCopyQueueDescriptor as MemCopyQueueDescriptor
from .memcopy import OutputQueueDescriptor as OutputQueueDescriptor
from .pooling import Pooling2dQueueDescriptor as Pooling2dQueueDescriptor
from .precompiled import PreCompiledQueueDescriptor as PreCompiledQueueDescriptor
from .quantization import CastQueueDescriptor as CastQueueDescriptor
from .quantization import DequantizeQueueDescriptor as DequantizeQueueDescriptor
from .quantization import QuantizeQueueDescriptor as QuantizeQueueDescriptor
from .recurrent import SvdfQueueDescriptor as SvdfQueueDescriptor
from .recurrent import (
    UnidirectionalSequenceLstmQueueDescriptor as UnidirectionalSequenceLstmQueueDescriptor,
)
from .reductions import ArgMinMaxQueueDescriptor as ArgMinMaxQueueDescriptor
from .reductions import CumulativeSumQueueDescriptor as CumulativeSumQueueDescriptor
from .reductions import MeanQueueDescriptor as MeanQueueDescriptor
from .reductions import ReduceQueueDescriptor as ReduceQueueDescriptor
from .reductions import TopKQueueDescriptor as TopKQueueDescriptor
from .resize import ResizeQueueDescriptor as ResizeQueueDescriptor
from .shapes import BroadcastToQueueDescriptor as BroadcastToQueueDescriptor
from .shapes import ConstantQueueDescriptor as ConstantQueueDescriptor
from .shapes import ExpandDimsQueueDescriptor as ExpandDimsQueueDescriptor
from .shapes import RangeQueueDescriptor as RangeQueueDescriptor
from .shapes import ReshapeQueueDescriptor as ReshapeQueueDescriptor
from .shapes import ReverseV2QueueDescriptor as ReverseV2QueueDescriptor
from .shapes import SqueezeQueueDescriptor as SqueezeQueueDescriptor
from .shapes import TileQueueDescriptor as TileQueueDescriptor
from .shapes import TransposeQueueDescriptor as TransposeQueueDescriptor
from .slices import SliceQueueDescriptor as SliceQueueDescriptor
from .slices import SplitterQueueDescriptor as SplitterQueueDescriptor
from .slices import StackQueueDescriptor as StackQueueDescriptor
from .slices import StridedSliceQueueDescriptor as StridedSliceQueueDescriptor
from .spectra import ComplexPartQueueDescriptor as ComplexPartQueueDescriptor
from .spectra import Rfft2dQueueDescriptor as Rfft2dQueueDescriptor
