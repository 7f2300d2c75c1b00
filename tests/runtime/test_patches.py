"""A patch of another library lasts while its feature is in use, and changes nothing for anyone else."""

import gc
import inspect
import pickle
import signal
import threading
import warnings
from multiprocessing.process import BaseProcess

import pytest
from integrations.jobs import lightning_job
from support import need

import warmstart as ws
from warmstart.kernels import inductor
from warmstart.runtime import patches
from warmstart.runtime.quiet import without_warnings

pytestmark = pytest.mark.filterwarnings("ignore")
both_names = pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])


@pytest.fixture(autouse=True)
def without_earlier_users():
    gc.collect()


def test_multiprocessing_is_as_stock_when_the_last_run_with_signals_is_closed(tmp_path):
    stock = BaseProcess.start
    first, second = (ws.Run(tmp_path / name, signals=[signal.SIGUSR1]) for name in "ab")
    first.close()
    assert BaseProcess.start is not stock
    second.close()
    assert BaseProcess.start is stock and stock.__code__.co_filename == inspect.getfile(BaseProcess)


def test_a_patch_that_someone_made_on_top_of_ours_survives():
    class Library:
        method = "stock"

    patches.apply("user", Library, "method", "ours({})".format)
    Library.method = f"theirs({Library.method})"
    patches.undo("user")
    assert Library.method == "theirs(ours(stock))"
    patches.apply("user", Library, "method", "ours({})".format)
    patches.undo("user")
    assert Library.method == "theirs(ours(stock))"


def test_only_our_own_threads_warnings_are_silenced_and_only_meanwhile():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with without_warnings():
            warnings.warn("ours", stacklevel=1)
            other = threading.Thread(target=warnings.warn, args=["theirs"])
            other.start()
            other.join()
        warnings.warn("later", stacklevel=1)
    assert [str(each.message) for each in caught] == ["theirs", "later"]


def test_restored_kernels_leave_torchs_tests_of_the_processor_as_stock():
    isa = need("torch._inductor.cpu_vec_isa")
    state = {"environment": inductor._environment(), "artifacts": b"", "libraries": {}}
    ws.CompiledKernels().load_state_dict(state | {"probes": {"avx2": ["_avx_code"]}})
    assert not [each for each in isa.supported_vec_isa_list if "check_build" in vars(each)]


def members_of(package):
    """Give all that the classes which we patch hold."""
    trainers = need(package)
    fabrics = need({"lightning.pytorch": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}[package])
    kinds = [trainers.Trainer, trainers.callbacks.ModelCheckpoint, fabrics.Fabric]
    kinds += [trainers.loops._FitLoop, trainers.loops._TrainingEpochLoop, trainers.loops._EvaluationLoop]
    kinds += [trainers.trainer.call, trainers.utilities.CombinedLoader]
    kinds += [trainers.trainer.connectors.checkpoint_connector._CheckpointConnector]
    for name in ("Strategy", "FSDPStrategy", "ModelParallelStrategy", "DeepSpeedStrategy"):
        kinds += [getattr(trainers.strategies, name), getattr(fabrics.strategies, name)]
    members = {(kind, name): each for kind in kinds for name, each in vars(kind).items()}
    return {(kind, name): each for (kind, name), each in members.items() if callable(each) or name[:2] != "__"}


def changed(stock, package):
    return {key: each for key, each in members_of(package).items() if each is not stock[key]}


@both_names
def test_lightning_is_as_stock_when_the_last_plugin_is_gone(package):
    stock = members_of(package)
    first = ws.lightning.CheckpointIO(background=True)
    spawned = pickle.loads(pickle.dumps(first))
    del first
    assert len(changed(stock, package)) == 39
    del spawned
    assert not changed(stock, package)


def test_lightning_is_as_stock_when_a_trainer_that_has_run_is_gone(tmp_path):
    stock = members_of("lightning.pytorch")
    lightning_job(tmp_path, epochs=2)
    gc.collect()
    assert not changed(stock, "lightning.pytorch")


def test_the_default_plugin_patches_nothing_that_only_background_saves_need():
    stock = members_of("lightning.pytorch")
    plugin = ws.lightning.CheckpointIO()
    names = {name for _, name in changed(stock, "lightning.pytorch")}
    assert plugin and "save_checkpoint" in names and not names & {"_teardown", "_save_checkpoint", "file_exists"}


@both_names
def test_a_patched_method_passes_another_trainers_call_on_as_it_came(package, monkeypatch):
    def recorder(*args, **kwargs):
        return args, list(kwargs.items())

    stock = members_of(package)
    plugin = ws.lightning.CheckpointIO(background=True)
    methods = {key: each for key, each in changed(stock, package).items() if callable(each)}
    assert all(inspect.signature(each) == inspect.signature(stock[key]) for key, each in methods.items())
    del plugin
    for kind, name in methods:
        monkeypatch.setattr(kind, name, recorder)
    plugin = ws.lightning.CheckpointIO(background=True)
    trainer = need(package).Trainer(logger=False, accelerator="cpu")
    for kind, name in methods:
        assert getattr(kind, name) is not recorder
        assert getattr(kind, name)(None, trainer=trainer, path=1) == recorder(None, trainer=trainer, path=1)
        assert getattr(kind, name)(trainer) == recorder(trainer)
    del plugin


@pytest.mark.parametrize("is_ours", [False, True])
def test_a_method_takes_its_keywords_in_any_order(is_ours, tmp_path):
    lightning = need("lightning")
    plugin = ws.lightning.CheckpointIO(background=True)
    trainer = lightning.Trainer(logger=False, accelerator="cpu", plugins=[plugin] * is_ours)
    assert lightning.pytorch.callbacks.ModelCheckpoint().file_exists(trainer=trainer, filepath=tmp_path)


def test_fabrics_sharded_strategy_still_refuses_other_plugins():
    fabric = need("lightning.fabric")
    strategy, plugin = fabric.strategies.FSDPStrategy(), ws.lightning.CheckpointIO()
    with pytest.raises(NotImplementedError):
        strategy.checkpoint_io = fabric.plugins.TorchCheckpointIO()
    strategy.checkpoint_io = plugin
    assert strategy.checkpoint_io is plugin
