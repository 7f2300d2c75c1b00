"""The code of a run's differences. Every core gives the Python path's bytes, and takes any bytes without harm."""

import numpy as np
import pytest
from support.core_cases import added, changed_run, code_of

from warmstart.memory import differences
from warmstart.memory.differences import Patch


def test_a_code_turns_the_old_words_into_the_new(every_core):
    for seed in range(300):
        old, new = changed_run(np.random.default_rng(seed))
        assert added(old, code_of(old, new)) == new.tobytes()


def test_the_example_in_the_manual():
    old = np.zeros(40, np.uint16)
    new = old.copy()
    new[[3, 30]] = 1, -3 & 0xFFFF
    assert code_of(old, new).hex(" ") == "05 00 01 00 00 2b 43 07"


@pytest.mark.parametrize("patch", [Patch(3, 2, 0), Patch(4, 3, 0), Patch(2, 2, 0), Patch(4, 2, 1)])
def test_a_patch_that_does_not_fit_is_refused(patch):
    with pytest.raises(ValueError):
        differences.add([memoryview(bytearray(4))], [patch], b"")
