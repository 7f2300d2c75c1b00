"""Weights whose value at any version can be worked out, for the tests of feeds."""

import os

import numpy as np

import warmstart as ws


def weights(version):
    """About one element in a hundred changes from one version to the next, and `frozen` never does."""
    rng = np.random.default_rng(0)
    state = {"large": rng.random((300, 700), np.float32), "small": rng.random(33).astype(np.float16)}
    for array in state.values():
        phase = rng.integers(100, size=array.shape)
        array.view(f"u{array.itemsize}")[...] += ((version + phase) // 100).astype(f"u{array.itemsize}")
    state["small"][0] = version
    return {**state, "frozen": np.arange(50), "version": version}


def blank():
    return {name: item * 0 for name, item in weights(0).items()}


def publish(feed, versions, **options):
    with ws.Publisher(feed, None, **options) as publisher:
        for version in versions:
            publisher.state = weights(version)
            publisher.publish(version)


def forms(feed):
    """Give each version's forms, such as {3: "delta full"}."""
    indexes = {"delta": "delta.index", "full": "model.safetensors.index.json"}
    folders = {int(path.name[8:]): os.listdir(path) for path in sorted(feed.glob("version-*"))}
    return {number: " ".join(form for form in indexes if indexes[form] in names) for number, names in folders.items()}


def file_of(feed, version, suffix=".delta"):
    return next((feed / f"version-{version:06}").glob(f"*{suffix}"))
