"""Unity's inference engines, with the ONNX operators that each imports and was seen to run rightly.

The lists are from running the importers and CPU backends under .NET, against onnxruntime.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from simherd.errors import SettingsError
from simherd.unity.versions import parse_release


class Engine(NamedTuple):
    """One inference engine, and the ML-Agents packages that come with it."""

    name: str
    packages: str


ENGINES = B2, B3, S1, S2, IE = (
    Engine("Barracuda 2", "2.0 to 2.2"),
    Engine("Barracuda 3", "2.3"),
    Engine("Sentis 1", "3.0.0-exp.1"),
    Engine("Sentis 2", "3.0.0"),
    Engine("Inference Engine", "4.0 and later"),
)
BARRACUDA, FROM_B3, FROM_S1, FROM_S2 = ENGINES[:2], ENGINES[1:], ENGINES[2:], ENGINES[3:]
_LOWEST_EDITOR_VERSION = 10
"""From here on, a number is that of the Unity Editor or of an ML-Agents "Release"."""

_IMPORTED = {
    ENGINES: """
        Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization
        Cast Ceil Clip Concat Constant ConstantOfShape Conv ConvTranspose Cos Cosh DepthToSpace Div
        Dropout Elu Equal Exp Expand Flatten Floor Gather Gemm GlobalAveragePool GlobalMaxPool
        Greater Identity ImageScaler InstanceNormalization LRN LSTM LeakyRelu Less LessOrEqual Log
        LogSoftmax MatMul Max MaxPool Mean Min Mul Multinomial Neg NonMaxSuppression NonZero Not
        OneHot Or PRelu Pad Pow RandomNormal RandomNormalLike RandomUniform RandomUniformLike Range
        Reciprocal ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Relu Reshape Resize Round
        Selu Shape Sigmoid Sign Sin Sinh Slice Softmax Softplus SpaceToDepth Split Sqrt Squeeze Sub
        Sum Swish Tan Tanh Tile TopK Transpose Unsqueeze Upsample Where Xor""",
    FROM_B3: "Erf HardSigmoid RoiAlign ScatterND",
    FROM_S1: """
        Bernoulli CastLike Celu Compress CumSum Einsum GatherElements GatherND Gelu GreaterOrEqual
        HardSwish Hardmax IsInf IsNaN LayerNormalization Mod ReduceL1 ReduceL2 ReduceLogSum
        ReduceLogSumExp ReduceSumSquare Scatter ScatterElements Shrink Size Softsign
        ThresholdedRelu Trilu""",
    FROM_S2: "GridSample",
    BARRACUDA: "MirrorPad",
    (IE,): "Mish",
}
_SEEN_AT_EVERY_OPSET = """
    Abs Add And ArgMax AveragePool BatchNormalization Cast Ceil Clip Concat Constant ConstantOfShape
    Conv Cos Div Elu Exp Expand Floor Gather Gemm GlobalAveragePool Greater Identity LeakyRelu Less
    Log LogSoftmax MatMul Max MaxPool Min Mul Multinomial Neg Not OneHot Or PRelu Pow
    RandomNormalLike RandomUniformLike Reciprocal Relu Reshape Selu Shape Sigmoid Sign Sin Slice
    Softmax Softplus Sqrt Sub Tanh Tile Transpose Where"""
_SEEN = {
    9: {
        ENGINES: """
            Flatten LSTM Pad ReduceMax ReduceMean ReduceMin ReduceSum Split Squeeze Unsqueeze""",
        FROM_B3: "Erf HardSigmoid",
        FROM_S1: "InstanceNormalization ReduceL2 ReduceLogSumExp",
    },
    15: {
        ENGINES: "Equal Flatten LessOrEqual ReduceMax ReduceMean ReduceMin Round",
        FROM_B3: "Erf HardSigmoid LSTM ReduceSum Squeeze Unsqueeze",
        FROM_S1: """
            CumSum GreaterOrEqual HardSwish InstanceNormalization Mod ReduceL2 ReduceLogSumExp
            Split""",
        FROM_S2: "Einsum GatherElements Pad",
    },
    18: {
        ENGINES: "Equal LessOrEqual Round",
        FROM_B3: """
            Erf Flatten HardSigmoid LSTM ReduceMax ReduceMean ReduceMin ReduceSum Squeeze
            Unsqueeze""",
        FROM_S1: """
            CumSum GatherND GreaterOrEqual HardSwish InstanceNormalization LayerNormalization Pad
            ReduceL2 ReduceLogSumExp Split""",
        FROM_S2: "Einsum GatherElements",
        (IE,): "Mish",
    },
}


def engines_that_import(operator: str) -> set[Engine]:
    return {each for some, names in _IMPORTED.items() if operator in names.split() for each in some}


def engines_seen_running(operator: str, opset: int) -> set[Engine]:
    """Goes by the measured opset whose operators are defined most like those of `opset`."""
    if operator in _SEEN_AT_EVERY_OPSET.split():
        return set(ENGINES)
    seen = _SEEN[9 if opset < 13 else 15 if opset < 18 else 18]
    return {each for some, names in seen.items() if operator in names.split() for each in some}


def engine_of(package: str | None) -> Engine | None:
    if not (package and (release := parse_release(package))):
        return None
    if release < (3, 0, 0):
        return B2 if release < (2, 3, 0) else B3
    if release < (4, 0, 0):
        return S1 if "-exp" in package else S2
    return IE


def describe_engines(engines: Collection[Engine]) -> str:
    if len(engines) == len(ENGINES):
        return "every Unity package"
    return ", ".join(
        f"{each.name} (package {each.packages})" for each in ENGINES if each in engines
    )


def check_package(version: object, option: str = "--package") -> None:
    release = parse_release(version) if isinstance(version, str) else None
    if release is None or release[0] not in range(2, _LOWEST_EDITOR_VERSION):
        raise SettingsError(
            f"{option} {version} is no version of com.unity.ml-agents that runs these models. "
            "Give the one that Unity's Package Manager shows, 2.0 or later, such as 2.0.1 or 4.0.0."
        )
