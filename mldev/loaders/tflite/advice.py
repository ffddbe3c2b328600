"""Which backend has which operators, so that a refusal points only to a way that works."""

from mldev.errors import ModelError
from mldev.loaders.tflite.reader import ModelFile, custom_name

_COMPILED_FOR = {
    custom_name("ethos-u"): "Arm's Ethos-U",
    custom_name("edgetpu-custom-op"): "the Edge TPU",
}
_LITERT_CUSTOM = {
    *("TFLite_Detection_PostProcess", "AudioSpectrogram", "Mfcc", "NumericVerify"),
    *("Convolution2DTransposeBias", "MaxPoolingWithArgmax2D", "MaxUnpooling2D"),
}
_LITERT_STABLEHLO = {
    *("ADD", "MULTIPLY", "MAXIMUM", "MINIMUM", "AND", "SHIFT_LEFT", "PAD", "GATHER", "SCATTER"),
    *("REDUCE_WINDOW", "RNG_BIT_GENERATOR", "COMPOSITE", "CASE"),
}
_NOT_IN_LITERT = {"CALL", "CONCAT_EMBEDDINGS", "DELEGATE", "PLACEHOLDER_FOR_GREATER_OP_CODES"}


def refuse_compiled(file: ModelFile) -> None:
    if name := next((one.name for one in file.operators if one.name in _COMPILED_FOR), None):
        raise ModelError(
            f"it was compiled for {_COMPILED_FOR[name]}, and only that hardware runs its operator "
            f"{name}. Load the model that it was compiled from"
        )


def litert_has(name: str) -> bool:
    if name.startswith("STABLEHLO_"):
        return name.removeprefix("STABLEHLO_") in _LITERT_STABLEHLO
    is_builtin = name.isidentifier() and name not in _NOT_IN_LITERT
    return is_builtin or name in map(custom_name, _LITERT_CUSTOM)


def suggest_litert(file: ModelFile) -> str:
    """The end of the native backend's refusal of a .tflite file."""
    if missing := sorted(name for name in file.all_operator_names() if not litert_has(name)):
        return f". No other backend has {', '.join(missing)} either"
    return '. backend="litert" runs more: `pip install ".[litert]"` in a clone of mldev'
