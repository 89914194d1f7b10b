"""PyTorch checkpoints as NumPy trees, without torch and without running the file's code."""

from weights_conversion.architectures import (
    Architecture,
    DenseNetArchitecture,
    ResNetArchitecture,
    Weights,
    architecture_from_json,
)
from weights_conversion.conversion import Conversion, convert
from weights_conversion.errors import CheckpointError

__all__ = [
    "Architecture",
    "CheckpointError",
    "Conversion",
    "DenseNetArchitecture",
    "ResNetArchitecture",
    "Weights",
    "architecture_from_json",
    "convert",
]
