"""Saves with TensorFlow and Keras, and records what their own readers give.

python with_tensorflow.py FOLDER SEED
"""

import os
import pickle
import sys

import keras
import numpy as np
import tensorflow as tf

os.makedirs(sys.argv[1], exist_ok=True)
os.chdir(sys.argv[1])
rng = np.random.default_rng(int(sys.argv[2]))
keras.utils.set_random_seed(int(sys.argv[2]))
right = {}


def note(name, prefix):
    reader = tf.train.load_checkpoint(prefix)
    right[name] = {key: reader.get_tensor(key) for key in reader.get_variable_to_shape_map()}


def random(dtype):
    shape = rng.integers(1, 5, rng.integers(0, 4))
    return tf.Variable(tf.cast(rng.random(shape) * 100, dtype))


kinds = "float16 bfloat16 float32 float64 int8 uint8 int16 uint16 int32 uint32 int64 uint64 bool complex64 complex128"
module = tf.Module()
module.numbers = {kind: random(kind) for kind in kinds.split()}
module.words = tf.Variable([["a", ""], ["é" * 100, "b"]])
module.empty = tf.Variable(tf.zeros((0, 3)))
manager = tf.train.CheckpointManager(tf.train.Checkpoint(module=module), "manager", max_to_keep=2)
manager.save()
module.numbers["float32"].assign(module.numbers["float32"] + 1)
note("manager", manager.save())

small = tf.Module()
small.weight = random("float32")
tf.saved_model.save(small, "saved_model")
note("saved_model", "saved_model/variables/variables")

os.makedirs("sliced")
with tf.Graph().as_default(), tf.compat.v1.Session() as session:
    for name, shape, axis in (("rows", (130, 3), 0), ("columns", (2, 7), 1)):
        start = tf.compat.v1.random_normal_initializer(seed=int(rng.integers(99)))
        partitioner = tf.compat.v1.fixed_size_partitioner(3, axis)
        tf.compat.v1.get_variable(name, shape, initializer=start, partitioner=partitioner)
    session.run(tf.compat.v1.global_variables_initializer())
    note("sliced", tf.compat.v1.train.Saver(sharded=True).save(session, "sliced/model.ckpt", write_meta_graph=False))

sharding = tf.train.CheckpointOptions(experimental_sharding_callback=tf.train.experimental.MaxShardSizePolicy(700))
note("shards", tf.train.Checkpoint(w=tf.Variable(rng.random((30, 9)))).write("shards/ckpt", options=sharding))

model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(4), keras.layers.Dense(2, dtype="bfloat16")])
model.save("model.keras")
model.save_weights("model.weights.h5")
names = [f"layers/{layer}/vars/{at}" for layer in ("dense", "dense_1") for at in (0, 1)]
model.save_weights("model.weights.json", max_shard_size=6e-8)
right["model.weights.json"] = right["model.keras"] = right["model.weights.h5"] = dict(zip(names, model.get_weights()))

with open("right.pickle", "wb") as file:
    pickle.dump(right, file)
