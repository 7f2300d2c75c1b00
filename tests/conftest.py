import contextlib
import gc
import os
import signal
import sys
import uuid
import warnings

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("support")
import support  # noqa: E402
from support import azurite, s3  # noqa: E402

pytest_plugins = ["support.windows"] if sys.platform == "win32" else []

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # the tests' programs take far longer to compile than to run
STARTUP = support.ROOT / "tests/support/startup"
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))
# A shell starts a job in the background with Ctrl-C ignored. The tests that send it would then wait forever.
signal.signal(signal.SIGINT, signal.default_int_handler)

# These start first, so that no worker is left alone with one of them at the end.
LONG_FILES = [
    "integrations/test_ranks.py",
    "project/test_manual.py",
    "stores/test_bucket_trouble.py",
    "kernels/test_inductor.py",
    "stores/test_one_writer.py",
    "interchange/test_libtorch.py",
    "stores/test_stores.py",
    "stores/test_durability.py",
]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting the tests imports the libraries, which makes many objects and little garbage."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.enable()


def pytest_collection_modifyitems(config, items):
    """Give a file's tests to one worker. The files that use forked.py go together, and so start only one server."""
    if not hasattr(config, "workerinput"):
        return
    for item in items:
        uses_server = {"forked", "on_ranks"} & vars(item.module).keys()
        item.add_marker(pytest.mark.xdist_group("forked" if uses_server else str(item.path)))
    places = {support.ROOT / "tests" / name: place for place, name in enumerate(LONG_FILES)}
    items.sort(key=lambda item: places.get(item.path, len(places)))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    support.is_in_a_quick_test = item.get_closest_marker("slow") is None


@pytest.fixture(scope="module", autouse=True)
def _collect_only_this_files_objects():
    """The libraries are millions of objects, which every full collection would go through, and every fork copy."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _keep_the_exit_status():
    """A test that preempts a Run and never asks would make pytest itself exit with 75."""
    yield
    if preemption := sys.modules.get("warmstart.run.preemption"):
        preemption.unnoticed.clear()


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


@pytest.fixture(scope="session")
def azure():
    with azurite.server() as settings:
        yield settings


@pytest.fixture(params=["local", "s3", support.slow("az")])
def root(request, tmp_path, monkeypatch):
    if request.param == "az":
        for name, value in request.getfixturevalue("azure").items():
            monkeypatch.setenv(name, value)
        return f"az://{azurite.CONTAINER}/{uuid.uuid4().hex}"
    return str(tmp_path) if request.param == "local" else s3.point_at(request.getfixturevalue("port"), monkeypatch)


@pytest.fixture
def proxied(port, monkeypatch):
    with s3.Proxy(port) as proxy:
        yield proxy, s3.point_at(proxy.server_port, monkeypatch)
        proxy.shutdown()


@pytest.fixture
def no_other_warnings():
    """Unlike a module's `filterwarnings`, this yields to a test's own."""
    warnings.filterwarnings("ignore", "warmstart. the mirror .* has fallen behind", append=True)
    warnings.filterwarnings("error", "warmstart", append=True)
