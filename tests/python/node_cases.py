"""The node tests of the installed onnx package, in the order of their names."""

import warnings

from onnx.backend.test.case.node import collect_testcases

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    CASES = sorted(collect_testcases(None), key=lambda case: case.name)
