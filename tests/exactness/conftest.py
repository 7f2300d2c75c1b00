import functools

import pytest
from exactness.jobs import Job, complaints


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """Give the weights with which a script ends if nothing stops it."""

    @functools.cache
    def weights_of(name):
        job = Job(name, tmp_path_factory.mktemp(name))
        assert not complaints([job.start()])
        return job.weights()

    return weights_of
