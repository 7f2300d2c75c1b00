import os
import pickle

import numpy as np
import pytest
import support
import torch

import warmstart as ws


def test_another_process_opens_a_storage_without_a_copy_and_a_kill_leaves_nothing(tmp_path):
    before = os.listdir("/dev/shm")
    owner = support.start(
        """
        import pickle, warmstart as ws
        storage = ws.Storage(1 << 20, "shared")
        print(pickle.dumps(storage).hex(), flush=True)
        input()
        print(storage.numpy()[5], storage.received, flush=True)
        input()
        """,
        TMPDIR=tmp_path,
    )
    handle = bytes.fromhex(owner.stdout.readline())
    storage = pickle.loads(handle)
    storage.numpy()[5] = 42
    print(file=owner.stdin, flush=True)
    assert owner.stdout.readline() == "42 False\n" and len(handle) < 500 and storage.received
    with pytest.raises(ws.Error, match="another process owns it"):
        storage.resize(1)
    owner.kill()
    owner.communicate()
    assert storage.numpy()[5] == 42 and not os.listdir(tmp_path)
    assert not [name for name in os.listdir("/dev/shm") if name not in before and "warmstart" in name]
    with pytest.raises(ws.Error, match="gone"):
        pickle.loads(handle)


def test_a_loaded_tree_serves_workers_from_one_copy(path, tmp_path, both_paths):
    ws.save({"array": np.zeros(1000), "tensor": torch.zeros(1000), "other": np.ones(3)}, path)
    (tmp_path / "serve.py").write_text(
        """
import pickle, sys
import torch.multiprocessing
import warmstart as ws

def work(tree):
    tree["array"][1:][0] = tree["tensor"][2] = 7

if __name__ == "__main__":
    tree = ws.load(sys.argv[1], device="shared")
    worker = torch.multiprocessing.get_context("spawn").Process(target=work, args=(tree,))
    worker.start()
    worker.join()
    assert tree["array"][1] == tree["tensor"][2] == 7 and tree["other"].sum() == 3
    assert pickle.loads(pickle.dumps(tree["other"].copy())).tolist() == [1, 1, 1]
"""
    )
    support.python(
        "import subprocess, sys; subprocess.check_call([sys.executable, *sys.argv[1:]])", tmp_path / "serve.py", path
    )
