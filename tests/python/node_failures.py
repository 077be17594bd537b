"""The ONNX node tests that Burnish fails, each with its reason."""

from typing import NamedTuple

import onnx

BEFORE_1_24 = tuple(map(int, onnx.__version__.split(".")[:2])) < (1, 24)


class Failure(NamedTuple):
    names: str  # A regular expression for the whole name, less "test_".
    reason: str
    refused: bool = True  # False if it runs, and its result is outside the suite's tolerance.
    applies: bool = True  # False where the installed onnx expects other values.


KNOWN_FAILURES = [
    # Among the counted cases.
    Failure(
        "logsoftmax_small_log_probability_float(32|64)_.*_expanded(_ver18)?",
        "the graph spells out log(sum(exp(x))), yet expects digits that only log1p keeps",
        refused=False,
    ),
    Failure(
        "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
        "it counts the overhang of ceil_mode as padding; ONNX Runtime and Burnish do not",
        refused=False,
        applies=not BEFORE_1_24,
    ),
    Failure(
        "maxunpool_export_with_output_shape|resize_downsample_scales_(cubic|linear)_align_corners",
        "Burnish gives the values that onnx 1.24 corrected these to",
        refused=False,
        applies=BEFORE_1_24,
    ),
    Failure(
        "affine_grid_3d_align_corners_expanded",
        "data decides between branches whose results differ in rank",
    ),
    Failure(
        "dft_inverse(_opset19)?",
        "it expects NumPy's rounding error, 1.9e-7, where the exact result is 0",
        refused=False,
    ),
    # Outside them.
    Failure("(adagrad|adam|momentum|nesterov_momentum)(_multiple)?", "training is left out"),
    Failure("ai_onnx_ml_.*", "ai.onnx.ml is left out"),
    Failure("image_decoder_.*", "image decoding is left out"),
    Failure("(equal_string|regex_full_match|string_|strnormalizer).*", "strings are left out"),
    Failure(
        "bernoulli.*|training_dropout(_default)?(_mask)?",
        "it expects the draws of NumPy's generator",
        refused=False,
    ),
    Failure("if_opt", "data decides whether an optional is present"),
    Failure(
        "loop13_seq|loop16_seq_none|split_to_sequence_1",
        "data decides the length of a sequence that is an output",
    ),
    Failure(
        "sequence_insert_at_front",
        "data decides a position in a sequence whose elements differ in shape",
    ),
]
