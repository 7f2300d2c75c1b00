"""One small checkpoint for each row of the table of formats. Each holds WEIGHT under some name."""

import gzip
import pickle
import shutil
import struct
import zipfile

import numpy as np

import warmstart as ws
from support import frameworks, need

WEIGHT = np.arange(1, 25, dtype=np.float32).reshape(4, 6)


def _torch_state():
    return {"w": need("torch").tensor(WEIGHT)}


def _to_file(write):
    def make(path):
        with path.open("wb") as file:
            write(file)

    return make


def _gguf(path):
    writer = need("gguf").GGUFWriter(path, "llama")
    writer.add_array("tokens", ["a", "b"])
    writer.add_tensor("q", np.ones((2, 34), np.uint8), raw_dtype=need("gguf").GGMLQuantizationType.Q8_0)
    writer.add_tensor("w", WEIGHT)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _hdf5(path):
    with need("h5py").File(path, "w") as file:
        file["w"] = WEIGHT


def _keras(path):
    _hdf5(path.with_name("weights"))
    with zipfile.ZipFile(path, "w") as archive:
        archive.write(path.with_name("weights"), "model.weights.h5")
    path.with_name("weights").unlink()


def _onnx(path):
    onnx = need("onnx")
    graph = onnx.helper.make_graph([], "graph", [], [], [onnx.numpy_helper.from_array(WEIGHT, "w")])
    path.write_bytes(onnx.helper.make_model(graph).SerializeToString())


def _archive(kind):
    def make(path):
        ws.save({"w": WEIGHT}, path.with_name("inner") / "model", shard_bytes=100)
        shutil.move(shutil.make_archive(path, kind, path.with_name("inner")), path)
        shutil.rmtree(path.with_name("inner"))

    return make


def _run(path):
    with ws.Run(path, {"w": WEIGHT}) as run:
        run.save(1)


def _dcp(writer=None, **options):
    def make(path):
        dcp = need("torch.distributed.checkpoint")
        dcp.save(_torch_state(), storage_writer=writer(dcp, path) if writer else dcp.FileSystemWriter(path), **options)

    return make


def _per_rank(path):
    path.mkdir()
    need("torch").save(_torch_state(), path / "model_world_size_1_rank_0.pt")


def _megatron(path):
    _dcp()(path)
    need("torch").save({"iteration": 3}, path / "common.pt")


def _megatron_rank(path):
    (path / "mp_rank_00").mkdir(parents=True)
    need("torch").save({"model": _torch_state()}, path / "mp_rank_00/model_optim_rng.pt")


def zarr_array(path, array, chunks=None):
    """Write an array, and give tensorstore's spec of it with a relative path, as T5X records that."""
    metadata = {"shape": [*array.shape], "chunks": chunks or [*array.shape], "compressor": {"id": "gzip", "level": 1}}
    spec = {"driver": "zarr", "dtype": array.dtype.name, "metadata": metadata}
    store = need("tensorstore").open(spec | {"kvstore": {"driver": "file", "path": str(path)}}, create=True)
    store.result().write(array).result()
    return spec | {"kvstore": {"driver": "file", "path": f"{path.name}/"}}


def _t5x(path):
    tree = {"version": 3, "optimizer": {"target": {"w": zarr_array(path / "target.w", WEIGHT)}}}
    (path / "checkpoint").write_bytes(need("flax.serialization").msgpack_serialize(tree))


def _fixture(name):
    return lambda path: shutil.copytree(frameworks.FIXTURES / name, path)


def _feed(path):
    with ws.Publisher(path, {"w": WEIGHT * 0}) as publisher:
        publisher.publish(0)
        publisher.state = {"w": WEIGHT}
        publisher.publish(1)


def _of_a_trainer(path):
    ws.save({"w": WEIGHT}, path / "adapter_model.safetensors")
    (path / "trainer_state.json").write_text("{}")


FILES = {
    "warmstart": lambda path: ws.save({"w": WEIGHT}, path, compress=True),
    "safetensors": lambda path: need("safetensors.numpy").save_file({"w": WEIGHT}, path),
    "torch": lambda path: need("torch").save(_torch_state(), path),
    "npz": _to_file(lambda file: np.savez(file, w=WEIGHT)),
    "npy": _to_file(lambda file: np.save(file, WEIGHT)),
    "pickle": _to_file(lambda file: pickle.dump({"w": WEIGHT}, file)),
    "joblib": lambda path: need("joblib").dump({"w": WEIGHT}, path),
    "compressed": lambda path: path.write_bytes(gzip.compress(pickle.dumps({"w": WEIGHT}))),
    "zip": _archive("zip"),
    "tar": _archive("tar"),
    "GGUF": _gguf,
    "HDF5": _hdf5,
    "Keras": _keras,
    "ONNX": _onnx,
    "msgpack": lambda path: path.write_bytes(need("flax.serialization").to_bytes({"w": WEIGHT, "more": [1.5, "a"]})),
    "Arm kernel cache": lambda path: path.write_bytes(struct.pack("<2I", 1, WEIGHT.nbytes) + b"w" + WEIGHT.tobytes()),
}
FOLDERS = {
    "index": lambda path: ws.save({"w": WEIGHT}, path, shard_bytes=100),
    "model": lambda path: ws.save({"w": WEIGHT}, path / "weights.safetensors"),
    "run": _run,
    "feed": _feed,
    "trainer's": _of_a_trainer,
    "trainer's output": lambda path: _of_a_trainer(path / "checkpoint-2"),
    "DCP": _dcp(),
    "DCP by rank": _dcp(use_collectives=False),
    "DCP pieces": _dcp(lambda dcp, path: dcp.HuggingFaceStorageWriter(str(path), save_distributed=True)),
    "per-rank": _per_rank,
    "Megatron": _megatron,
    "Megatron rank": _megatron_rank,
    "T5X": _t5x,
    "Orbax": lambda path: need("orbax.checkpoint").PyTreeCheckpointer().save(path, {"w": WEIGHT}),
}
# These need their frameworks to be made, and hold other values.
RECORDED = {
    "DeepSpeed": _fixture("zero/stage3-bfloat16/global_step3"),
    "DeepSpeed stage 0": _fixture("zero/stage0-bfloat16/global_step3"),
    "DeepSpeed run": _fixture("zero/stage2-bfloat16"),
    "TensorFlow": _fixture("tensorflow/sliced"),
    "SavedModel": _fixture("tensorflow/saved_model"),
}
