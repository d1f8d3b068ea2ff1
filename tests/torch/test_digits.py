import runpy

import numpy as np


def test_the_example_learns_as_pytorch_does(request):
    example = runpy.run_path(str(request.config.rootpath / "examples" / "digits.py"))
    accuracy, ours, theirs = example["main"](["--device", "cpu"])
    assert accuracy > 0.95
    np.testing.assert_allclose(ours[:2], theirs[:2], rtol=1e-3)
    np.testing.assert_allclose(ours, theirs, rtol=0.1)  # rounding moves a ReLU's corner, and the two then drift
