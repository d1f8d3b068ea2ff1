"""The author's names and text stay text in generated source."""

import numpy as np
import pytest

from tests.agreement import last_def

NAMES = ["class", "threadIdx", "expf", "tc_check", "NULL", "M_PI", "__global__", "_ok", "EOF", "linux", "λ", "行"]
NAMES += ["block", "thread", "v_class", "size_t", "INT8_MAX"]


@pytest.mark.parametrize("backend", ["simulator", "cpu"])
def test_any_name_compiles(backend):
    parameters = ", ".join(f"float(N) {name}" for name in NAMES)
    terms = " + # */ ??/ \\\n".join(f"{name}(while)" for name in NAMES)
    function = last_def(f"def main({parameters}) -> (return) {{ return(while) = exp(0 * class(while)) + {terms} }}")
    result = function(*(np.full(3, n, np.float32) for n in range(len(NAMES))), backend=backend)
    np.testing.assert_array_equal(result, 1 + sum(range(len(NAMES))))
