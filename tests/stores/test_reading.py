"""What holds for every store that is read, and what is particular to the web, the Hub and storage options."""

import shutil
import traceback

import numpy as np
import pytest
from support import assert_same, cli, contents, need, s3, web

import warmstart as ws
from warmstart.stores import locate, table, web_client

STATE = {"a": np.arange(1_500_000, dtype=np.float32), "b": np.ones(300_000), "step": 3}
TOKEN = "hf_secret123"


@pytest.fixture
def files(tmp_path):
    folder = tmp_path / "files"
    ws.save(STATE, folder / "sharded", shard_bytes=4_000_000)
    ws.save(STATE, folder / "one file")
    need("safetensors.numpy").save_file({"a": STATE["a"]}, folder / "plain")
    (folder / "empty").touch()
    return folder


@pytest.fixture
def server(files, monkeypatch):
    monkeypatch.setattr(web_client, "PAUSES_S", (0, 0))
    monkeypatch.setattr(need("huggingface_hub.constants"), "HF_HUB_OFFLINE", False)
    with web.serving(files) as server:
        yield server


@pytest.fixture
def hub(server, tmp_path):
    return {"endpoint": server.url, "token": TOKEN, "cache_dir": tmp_path / "cache"}


@pytest.fixture
def bucket(port, monkeypatch):
    """A prefix, and the options that reach it. The environment has keys that do not."""
    root = s3.point_at(port, monkeypatch)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    return root, {"key": s3.KEY, "secret": s3.SECRET, "client_kwargs": {"endpoint_url": f"http://127.0.0.1:{port}"}}


class Store:
    def __init__(self, root, options, put):
        self.root, self.options, self.put = root, options, put

    def path(self, name=""):
        return locate.readable_of(locate.with_options(f"{self.root}/{name}", self.options))


@pytest.fixture(params=["local", *(store.module for store in table.STORES), "fsspec"])
def store(request, files):
    def on_disk(name, data):
        (files / name).write_bytes(data)

    if request.param == "local":
        return Store(str(files), {}, on_disk)
    if request.param == "web":
        return Store(request.getfixturevalue("server").url, {}, on_disk)
    if request.param == "hub":
        return Store("hf://org/model", request.getfixturevalue("hub"), on_disk)
    if request.param == "fsspec":
        return Store(f"local://{files}", {"auto_mkdir": False}, on_disk)
    made = Store(*request.getfixturevalue("bucket"), lambda name, data: made.path(name).write(data))
    for name, data in contents(files).items():
        made.put(name, data)
    return made


@pytest.mark.parametrize("name", ["one file", "sharded", "sharded/", "sharded/model.safetensors.index.json"])
def test_files_and_folders_load(store, name):
    assert_same(ws.load(f"{store.root}/{name}", storage_options=store.options), STATE)


def test_every_function_that_reads_takes_options(store, path):
    url, options = f"{store.root}/sharded", {"storage_options": store.options}
    live = {"a": np.zeros_like(STATE["a"]), "b": np.zeros_like(STATE["b"]), "step": 0}
    assert ws.match(live, url, **options).fits
    assert_same(ws.restore(live, url, **options), STATE)
    ws.convert(url, path, **options)
    assert_same(ws.load(path), STATE)


def test_any_range_reads(store, files):
    data, source = (files / "plain").read_bytes(), store.path("plain").open()
    assert source.size_bytes == len(data)
    for start, count in [(0, 1), (16_000, 1000), (len(data) - 5, 5), (7, 5_000_000), (9, 0)]:
        assert source.read(start, count) == data[start : start + count]
    source.close()


def test_paths_know_what_they_are(store):
    file, folder = store.path("one file"), store.path("sharded/")
    assert (file.is_file(), file.is_folder(), folder.is_file(), folder.is_folder()) == (True, False, False, True)
    assert file.base_name == "one file" and folder.parent().child("one file").is_file()
    assert not folder.can_list or {"plain": False, "sharded": True}.items() <= {
        (name, entry.is_folder) for name, entry in store.path().entries().items()
    }


def test_what_is_missing_is_not_found(store):
    with pytest.raises(FileNotFoundError, match="nothing"):
        ws.open(f"{store.root}/nothing", storage_options=store.options)


def test_an_empty_file_is_called_empty(store):
    with pytest.raises(ws.CorruptError, match="is empty"):
        ws.open(f"{store.root}/empty", storage_options=store.options)


def test_a_file_that_changes_during_a_read_is_an_error(store, files):
    with ws.open(f"{store.root}/plain", storage_options=store.options) as checkpoint:
        store.put("plain", (files / "plain").read_bytes()[:-4] + bytes(4))
        with pytest.raises((OSError, ws.CorruptError), match="changed|modified"):
            checkpoint.read("a")


def test_inspect_fetches_the_headers_alone(server):
    assert cli("inspect", f"{server.url}/sharded/")[0] == 0
    assert 0 < sum(each.sent_bytes for each in server.seen) < 40_000


def test_a_server_without_ranges_works(server):
    server.has_ranges = False
    assert_same(ws.load(f"{server.url}/sharded"), STATE)


def test_passing_trouble_is_waited_out(server):
    server.statuses, server.cuts = [503, 429], 2
    assert_same(ws.load(f"{server.url}/one file"), STATE)


@pytest.mark.parametrize("way", ["web", "hub"])
def test_a_token_does_not_follow_a_redirect_to_another_host(server, hub, files, way):
    with web.serving(files) as other:
        server.redirect_to = other.url
        if way == "web":
            tree = ws.load(f"{server.url}/sharded", storage_options={"headers": {"Private-Token": TOKEN}})
        else:
            tree = ws.load("hf://org/model/sharded", storage_options=hub)
    assert_same(tree, STATE)
    assert all(TOKEN in str(each) for each in server.seen) and other.seen and TOKEN not in str(other.seen)


@pytest.mark.parametrize("status", [200, 401, 404, 500, None])
def test_no_secret_is_shown(server, status):
    url = f"http://user:{TOKEN}@127.0.0.1:{server.server_port if status else s3.free_port()}/plain?key={TOKEN}"
    server.statuses = [status] * 50 if status != 200 else []
    assert TOKEN not in str([cli("inspect", url), cli("verify", url), cli("diff", "--json", url, url)])
    if status != 200:
        with pytest.raises(OSError) as caught:
            ws.open(url)
        assert TOKEN not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("revision", ["v1", "refs/pr/1"])
def test_a_revision_is_fixed_to_its_commit(server, hub, revision):
    assert_same(ws.load(f"hf://org/model@{revision}/sharded", storage_options=hub), STATE)
    assert "/revision/" in server.seen[0].path and all(web.COMMIT in each.path for each in server.seen[1:])


def test_a_missing_revision_is_not_found(hub):
    with pytest.raises(FileNotFoundError, match="revision"):
        ws.open("hf://org/model@v2", storage_options=hub)


@pytest.fixture
def cached(hub):
    repository = hub["cache_dir"] / "models--org--model"
    ws.save(STATE, repository / "snapshots" / web.COMMIT / "one file")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(web.COMMIT)


def test_what_is_in_the_hubs_cache_is_not_fetched(server, hub, cached):
    assert_same(ws.load("hf://org/model/one file", storage_options=hub), STATE)
    assert len(server.seen) == 1


def test_the_cache_serves_when_the_hub_does_not(server, hub, cached):
    server.statuses = [503] * 20
    with pytest.warns(UserWarning, match="local cache"):
        assert_same(ws.load("hf://org/model/one file", storage_options=hub), STATE)


def restore_as_one_of_two(hub):
    """Rank 1 is offline, and so reads the cache."""
    dist = need("torch").distributed
    dist.init_process_group("gloo")
    need("huggingface_hub").constants.HF_HUB_OFFLINE = bool(dist.get_rank())
    with pytest.raises(ws.Error, match="at different commits"):
        ws.restore(dict(STATE), "hf://org/model/one file", storage_options=hub, group=dist.group.WORLD)


@pytest.mark.slow
def test_ranks_that_a_branch_leads_to_other_commits_are_refused(server, hub):
    from support.forked import on_ranks  # at the top, it would send this whole file to the busiest worker

    repository, older = hub["cache_dir"] / "models--org--model", "0" * 40
    ws.save(STATE, repository / "snapshots" / older / "one file")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(older)
    assert on_ranks(2, restore_as_one_of_two, hub) == [0, 0]


def test_a_chained_fsspec_url_reads(files, tmp_path):
    archive = shutil.make_archive(tmp_path / "packed", "zip", files)
    assert_same(ws.load(f"zip://sharded::file://{archive}"), STATE)


@pytest.mark.parametrize("url", ["http://127.0.0.1:1/a", "hf://org/model", "memory://a"])
def test_a_store_that_is_only_read_refuses_a_save(url):
    with pytest.raises(ws.UnsupportedError, match="only reads"):
        ws.save(STATE, url)


def test_saves_and_runs_take_options(bucket):
    root, options = bucket
    ws.save_async(STATE, f"{root}/folder/", storage_options=options).result()
    assert ws.open(f"{root}/folder", storage_options=options).details["shards"] == 1
    with ws.Run(f"{root}/run", STATE, storage_options=options) as run:
        run.save(4)
    with ws.Run(f"{root}/run", {**STATE, "a": STATE["a"] * 0}, storage_options=options) as run:
        assert run.resume() == 4
        assert_same(run.state, STATE)
    with pytest.raises(PermissionError):
        ws.open(f"{root}/folder")


def test_two_stores_each_get_their_own_options(server, bucket):
    (root, options), source = bucket, f"{server.url}/one file"
    with pytest.raises(ValueError, match="by scheme"):
        ws.convert(source, f"{root}/copy", storage_options=options)
    ws.convert(source, f"{root}/copy", storage_options={"s3": options, "http": {"headers": {"Token": TOKEN}}})
    assert_same(ws.load(f"{root}/copy", storage_options=options), STATE)
    assert TOKEN in str(server.seen) and s3.SECRET not in str(server.seen)
