import contextlib
import os

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("support")
import support  # noqa: E402
from support import s3  # noqa: E402

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"
os.environ["JAX_PLATFORMS"] = "cpu"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ckpt.safetensors"


@pytest.fixture(params=["tuned", "portable"])
def both_paths(request, monkeypatch):
    monkeypatch.setenv("WARMSTART_PORTABLE", str(int(request.param == "portable")))


@contextlib.contextmanager
def core_in_use(kind, monkeypatch):
    from warmstart.memory import core

    compiled = core.compiled
    if kind == "Python":
        monkeypatch.setattr(core, "compiled", None)
        yield
        return
    if compiled is None:
        support.missing("the compiled core")
    if compiled.allow_avx2(kind == "AVX2") != (kind == "AVX2"):
        pytest.skip("needs a processor with AVX2")
    yield
    compiled.allow_avx2(True)


@pytest.fixture(params=["AVX2", "plain C"])
def compiled_core(request, monkeypatch):
    with core_in_use(request.param, monkeypatch):
        yield


@pytest.fixture(params=["AVX2", "plain C", "Python"])
def every_core(request, monkeypatch):
    with core_in_use(request.param, monkeypatch):
        yield


@pytest.fixture
def trip(path):
    """Save a state and load it again."""
    import warmstart as ws

    def run(state, **options):
        ws.save(state, path)
        return ws.load(path, **options)

    return run


@pytest.fixture(scope="session")
def queue():
    """A queue on a real OpenCL driver."""
    cl = support.need("pyopencl")
    try:
        return cl.CommandQueue(cl.Context(cl.get_platforms()[0].get_devices()[:1]))
    except cl.Error:
        support.missing("an OpenCL driver")


@pytest.fixture(scope="session")
def port(tmp_path_factory):
    """A real S3 server's."""
    support.need("obstore")
    if not s3.program():
        support.missing("minio")
    with s3.server(tmp_path_factory.mktemp("minio") / "data") as port:
        yield port


@pytest.fixture(params=["local", "s3"])
def root(request, tmp_path, monkeypatch):
    return str(tmp_path) if request.param == "local" else s3.point_at(request.getfixturevalue("port"), monkeypatch)


@pytest.fixture
def proxied(port, monkeypatch):
    with s3.Proxy(port) as proxy:
        yield proxy, s3.point_at(proxy.server_port, monkeypatch)
        proxy.shutdown()
