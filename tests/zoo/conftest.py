import random

import numpy as np
import pytest
from support import need


@pytest.fixture(autouse=True)
def _leave_the_global_generators_as_they_were():
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    with need("torch").random.fork_rng(devices=[]):
        yield
    random.setstate(python_state)
    np.random.set_state(numpy_state)


@pytest.fixture
def offline(monkeypatch):
    """Some architectures look for a faster kernel on the Hugging Face Hub. The zoo downloads nothing."""
    monkeypatch.setattr(need("huggingface_hub.constants"), "HF_HUB_OFFLINE", True)
