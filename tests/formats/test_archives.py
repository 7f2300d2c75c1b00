"""Members of an archive that have no suffix."""

import zipfile

import pytest
from support import examples

import warmstart as ws


def packed(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path


def example(kind, folder):
    examples.FILES[kind](folder / "member")
    return (folder / "member").read_bytes()


@pytest.mark.parametrize("kind", ["npz", "torch", "npy", "safetensors", "pickle"])
def test_one_is_known_by_its_bytes(tmp_path, kind):
    members = {"data": '{"gamma": 0.99}', "parameters": example(kind, tmp_path), "LICENSE": "x^2", "empty": ""}
    with ws.open(packed(tmp_path / "agent.zip", members)) as checkpoint:
        (name,) = checkpoint.tensors
        assert checkpoint.read(name, framework="numpy").tolist() == examples.WEIGHT.tolist()
        assert checkpoint.details["unread"] == ["data", "LICENSE", "empty"]


def test_one_beside_another_checkpoint_is_a_branch(tmp_path):
    sources = packed(tmp_path / "sources", {"train.py": "pass"}).read_bytes()
    members = {"policy.npz": example("npz", tmp_path), "critic": example("npz", tmp_path), "sources": sources}
    assert ws.load(packed(tmp_path / "agent.zip", members)).keys() == {"policy", "critic"}
