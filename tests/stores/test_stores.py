"""One contract for local folders and S3, then what only a network can do to it."""

import contextlib
import errno
import os
import pathlib
import traceback

import numpy as np
import pytest
from support import assert_same, cli, need, s3, slow

import warmstart as ws
from warmstart.stores import upload
from warmstart.stores.locate import folder_of

OLD = {"w": np.zeros(3), "n": 1}
NEW = {"w": np.random.default_rng(0).random(2_500_000), "n": 2}


@pytest.mark.parametrize("options", [{}, {"compress": True}, {"shard_bytes": 1 << 20}], ids=str)
def test_a_checkpoint_is_replaced_whole_or_not_at_all(options, root):
    def fail_midway(done, total):
        if done:
            raise KeyboardInterrupt

    target = f"{root}/a b+c%20é/ckpt"
    ws.save(OLD, target, **options)
    with pytest.raises(KeyboardInterrupt):
        ws.save(NEW, target, progress=fail_midway, **options)
    assert_same(ws.load(target), OLD)
    ws.save_async(NEW, target, **options).result()
    assert_same(ws.restore({"w": np.zeros(2_500_000), "n": 0}, target), NEW)
    assert_same(ws.open(target).read("w", slice(-2, None)), NEW["w"][-2:])
    assert list(folder_of(f"{root}/a b+c%20é").entries()) == ["ckpt"]


def test_what_is_missing_or_empty_is_said(root):
    with pytest.raises(FileNotFoundError, match="absent"):
        ws.load(f"{root}/absent")
    folder_of(f"{root}/empty").write(b"")
    with pytest.raises(ws.CorruptError, match="empty"):
        ws.load(f"{root}/empty")


@pytest.mark.parametrize(
    "use",
    [
        lambda place: ws.save(OLD, place),
        lambda place: ws.save_async(OLD, place, shard_bytes=1),
        lambda place: ws.load(place),
        lambda place: ws.restore(dict(OLD), place),
        lambda place: ws.convert("local.safetensors", place),
        lambda place: ws.Run(place, OLD),
        lambda place: ws.Publisher(place, OLD),
        lambda place: ws.Subscriber(place),
    ],
)
@pytest.mark.parametrize("scheme", ["s3", "gs", "https", "file"])
def test_a_url_that_went_through_pathlib_is_refused_with_the_remedy(use, scheme, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ws.save(OLD, "local.safetensors")
    with pytest.raises(ValueError, match=f"as a string that has '{scheme}://'"):
        use(pathlib.Path(f"{scheme}://team/runs") / "gpt")
    assert os.listdir() == ["local.safetensors"]


def test_the_commands_refuse_a_url_that_has_lost_a_slash(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ws.save(OLD, "local.safetensors")
    for command in (["inspect"], ["verify"], ["prune", "--last", 1], ["cp", "local.safetensors"]):
        status, _, errors = cli(*command, "s3:/team/runs")
        assert status == 2 and "'s3://'" in errors, command
    assert os.listdir() == ["local.safetensors"]


def test_a_local_folder_whose_name_ends_in_a_colon_can_be_used(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for place in (tmp_path / "s3:/team/a.safetensors", "trial1:/a.safetensors"):
        ws.save(OLD, place)
        assert_same(ws.load(place), OLD)


def test_a_run_prunes_sets_aside_and_serves_the_command_line(root):
    with ws.Run(root, dict(OLD), keep=ws.keep.last(2)) as run:
        for step in (1, 2, 3):
            run.state["w"] = np.full(3, float(step))
            run.save(step)
    assert run.steps() == [2, 3]
    (shard,) = (name for name in folder_of(run.path(3)).entries() if name.endswith(".safetensors"))
    folder_of(run.path(3)).child(shard).write(b"damage")
    with run, pytest.warns(UserWarning, match="passed over"):
        assert run.resume() == 2 == run.state["w"][0]
    assert run.folders() == {"step-000002": "committed", "step-000003.damaged": "set aside"}
    for command in (
        ["ls", root],
        ["convert", run.path(2), f"{root}/o.pt"],
        ["diff", f"{root}/o.pt", run.path(2)],
        ["inspect", root],
    ):
        assert cli(*command)[0] == 0


def test_a_listing_longer_than_a_page(root):
    folder = folder_of(root)
    ws.save({str(at): np.array(at) for at in range(1010)}, root, shard_bytes=1)
    assert len(folder.entries()) == 1011


def test_parts_respect_the_services_limits():
    for size in (1, 80 << 30, 5 << 40):
        assert 5 << 20 <= upload.part_bytes(size) <= 5 << 30 and size / upload.part_bytes(size) < 10_000


def test_open_fetches_only_the_header_and_notices_a_change(proxied):
    proxy, url = proxied
    ws.save(NEW, url)
    proxy.log.clear()
    with ws.open(url) as opened:
        assert sum(entry[3] for entry in proxy.log) < 20_000
        ws.save({**NEW, "n": 3}, url)
        with pytest.raises(OSError, match="changed while") as caught:
            opened.read("w")
    assert caught.value.errno == errno.ESTALE


@pytest.mark.parametrize("cause", ["ours", "theirs"])
def test_a_failed_upload_is_aborted(cause, proxied):
    def fail(done, total):
        if cause == "ours" and any("partNumber" in entry[1] for entry in proxy.log):
            raise KeyboardInterrupt

    if cause == "theirs" and need("obstore").__version__.startswith("0.11."):
        pytest.skip("the last obstore for Python 3.10 leaves those parts to the bucket's lifecycle rule")
    proxy, url = proxied
    proxy.fault = lambda method, path: 400 if cause == "theirs" and "partNumber=2" in path else None
    with pytest.raises(KeyboardInterrupt if cause == "ours" else OSError):
        ws.save([NEW["w"] + at for at in range(6)], url, progress=fail)
    assert [entry[0] for entry in proxy.log if "uploadId" in entry[1] and entry[0] != "PUT"] == ["DELETE"]


@pytest.mark.parametrize("shard_bytes", [None, slow(1 << 20)])
def test_through_a_bad_network_a_save_is_whole_or_leaves_the_old_checkpoint(shard_bytes, proxied):
    proxy, url = proxied
    current, successes = 0, 0
    ws.save({**NEW, "n": current}, url, shard_bytes=shard_bytes)
    for number in range(1, 9):
        proxy.misbehave(0.25, number)
        possible = {current, number}
        with contextlib.suppress(OSError):
            ws.save({**NEW, "n": number}, url, shard_bytes=shard_bytes)
            possible, successes = {number}, successes + 1
        proxy.misbehave(0.15, number)
        loaded = ws.load(url)
        current = loaded["n"]
        assert current in possible and np.array_equal(loaded["w"], NEW["w"])
    assert successes >= 4


def test_credentials_never_appear_in_errors(port, monkeypatch):
    url = s3.point_at(port, monkeypatch)
    secrets = {"AWS_SECRET_ACCESS_KEY": "wrong-secret-value", "AWS_SESSION_TOKEN": "wrong-token-value"}
    for name, value in secrets.items():
        monkeypatch.setenv(name, value)
    with_password = url.replace("//", f"//{s3.KEY}:{s3.SECRET}@")
    for attempt in (
        lambda: ws.save(OLD, url),
        lambda: ws.save(NEW, url),
        lambda: ws.load(url),
        lambda: ws.load(with_password),
    ):
        with pytest.raises((OSError, ValueError), match="[cC]redentials") as caught:
            attempt()
        text = "".join(traceback.format_exception(caught.value))
        assert not any(secret in text for secret in (s3.KEY, s3.SECRET, *secrets.values()))
