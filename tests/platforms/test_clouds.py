"""What each cloud's documentation says that its store does, imitated by a proxy or by a small server."""

import json
import re
import time
import types
import urllib.parse

import numpy as np
import pytest
from support import assert_same, cli, need, s3, web

import warmstart as ws
from warmstart.stores import lease, web_client
from warmstart.stores.locate import folder_of

STATE = {"w": np.arange(2_500_000)}


def key_of(proxy, method, path):
    """obstore deletes even one object by a request for many."""
    in_body = re.search(rb"<Key>(.*?)</Key>", proxy.here.body) if method == "POST" else None
    return in_body[1].decode() if in_body else urllib.parse.urlsplit(path).path.split("/", 2)[-1]


def test_where_an_object_may_change_once_a_second_a_run_is_hardly_ever_refused(proxied):
    proxy, url = proxied
    changed_at, refused = {}, []

    def limit(method, path):
        if method in ("PUT", "POST", "DELETE"):
            if time.monotonic() - changed_at.get(key := key_of(proxy, method, path), -9) < 1:
                refused.append(key)
                return 429
            changed_at[key] = time.monotonic()
        return None

    proxy.fault = limit
    with ws.Run(url, state := {"w": np.zeros(4)}, every=1, keep=ws.keep.last(1)) as run:
        for _ in run.loop(2):
            state["w"] += 1
    assert len(refused) <= 2 and set(folder_of(url).entries()) == {"step-000002", ".outcome", ".timesheet"}


@pytest.mark.filterwarnings("ignore:warmstart")
def test_keys_that_may_not_delete_still_let_go_of_a_lease(proxied, monkeypatch):
    proxy, url = proxied
    refusal = "<DeleteResult><Error><Key>{}</Key><Code>AccessDenied</Code><Message>No</Message></Error></DeleteResult>"
    proxy.fault = lambda *asked: (
        (200, {}, refusal.format(key_of(proxy, *asked)).encode()) if asked[0] == "POST" else None
    )
    monkeypatch.setattr(lease, "_is_dead", lambda record: pytest.fail("the lease still names a holder"))
    for number in (1, 2):
        ws.save({"n": number}, f"{url}/folder/")
        with ws.Run(f"{url}/run", state := {"n": 0}, keep=ws.keep.last(1)) as run:
            assert run.resume() == number - 1
            state["n"] = number
            run.save(number)
    assert ws.load(f"{url}/folder") == ws.load(f"{url}/run") == {"n": 2}
    with pytest.raises(PermissionError):
        folder_of(url).child("folder/model.safetensors.index.json").remove()


@pytest.mark.parametrize("first", ["save", "load"])
def test_a_bucket_in_another_region_is_found(first, proxied, monkeypatch):
    proxy, url = proxied
    if first == "load":
        ws.save(STATE, f"{url}/ckpt", storage_options={"region": "eu-west-1"})
    moved = 301, {"x-amz-bucket-region": "eu-west-1"}, b"<Error><Code>PermanentRedirect</Code></Error>"
    proxy.fault = lambda *_: None if "/eu-west-1/" in proxy.here.headers.get("Authorization", "") else moved
    if first == "save":
        ws.save(STATE, f"{url}/ckpt")
    assert_same(ws.load(f"{url}/ckpt"), STATE)


def test_a_run_and_its_mirror_have_options_of_their_own(port, monkeypatch):
    root = s3.point_at(port, monkeypatch)
    with s3.Proxy(port) as near, s3.Proxy(port) as far:
        homes = {f"{root}/run": near, f"{root}/run-mirror/": far}
        options = {url: {"endpoint": f"http://127.0.0.1:{proxy.server_port}"} for url, proxy in homes.items()}
        with ws.Run(f"{root}/run", {"n": 1}, mirror=f"{root}/run-mirror", storage_options=options) as run:
            run.save(1)
        for proxy in (near, far):
            assert {"mirror" in path for method, path, *_ in proxy.log if method == "PUT"} == {proxy is far}
            proxy.shutdown()
    assert ws.load(f"{root}/run-mirror") == {"n": 1}


def test_googles_federated_credentials_are_exchanged_for_a_token(port, tmp_path, monkeypatch):
    need("google.auth")
    tokens = []

    def google(method, path):
        if path == "/token":
            is_right = b"subject_token=from-the-identity-provider" in proxy.here.body
            return (
                (200, {}, json.dumps({"access_token": "exchanged", "expires_in": 3600}).encode()) if is_right else 401
            )
        tokens.append(proxy.here.headers.get("Authorization"))
        return (200, {}, b"<ListBucketResult/>") if "list-type" in path else 404

    with s3.Proxy(port) as proxy:
        proxy.fault, address = google, f"http://127.0.0.1:{proxy.server_port}"
        (tmp_path / "subject").write_text("from-the-identity-provider")
        about = {"type": "external_account", "audience": "a pool", "token_url": f"{address}/token"}
        about |= {"subject_token_type": "jwt", "credential_source": {"file": str(tmp_path / "subject")}}
        (tmp_path / "credentials.json").write_text(json.dumps(about))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "credentials.json"))
        with pytest.raises(FileNotFoundError):
            ws.load("gs://box/ckpt", storage_options={"base_url": address, "allow_http": True})
        proxy.shutdown()
    assert set(tokens) == {"Bearer exchanged"}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The Hub, the network that it redirects to, and a function that loads from them."""
    monkeypatch.setattr(need("huggingface_hub.constants"), "HF_HUB_OFFLINE", False)
    ws.save(STATE, tmp_path / "files/model.safetensors")
    with web.serving(tmp_path / "files") as hub, web.serving(tmp_path / "files") as network:
        hub.redirect_to = network.url
        options = {"endpoint": hub.url, "token": False, "cache_dir": tmp_path / "cache"}
        yield hub, network, lambda: ws.open("hf://org/model/model.safetensors", storage_options=options)


def test_the_hub_is_asked_the_way_to_a_file_once_and_again_when_that_has_expired(hub):
    hub, network, opened = hub
    with opened() as checkpoint:
        assert (checkpoint.read("w") == STATE["w"]).all()
        assert sum("/resolve/" in each.path for each in hub.seen) == 1 < len(network.seen)
        network.statuses = [403]
        assert (checkpoint.read("w") == STATE["w"]).all()
        assert sum("/resolve/" in each.path for each in hub.seen) == 2


@pytest.mark.parametrize("header", [{"RateLimit": '"resolvers";r=0;t=200'}, {"Retry-After": "200"}])
def test_a_server_that_limits_requests_is_waited_for_as_long_as_it_says(header, port, monkeypatch):
    pauses, answers = [], iter([(429, header, b"")])
    monkeypatch.setattr(web_client, "time", types.SimpleNamespace(sleep=pauses.append, monotonic=time.monotonic))
    with s3.Proxy(port) as proxy:
        proxy.fault = lambda *_: next(answers, 404)
        with pytest.raises(FileNotFoundError):
            ws.load(f"http://127.0.0.1:{proxy.server_port}/ckpt")
        proxy.shutdown()
    assert pauses == [200]


def test_a_missing_bucket_and_a_missing_prefix_are_called_so(port, monkeypatch):
    url = s3.point_at(port, monkeypatch)
    with pytest.raises(FileNotFoundError, match="No such bucket"), ws.Run("s3://absent/run", {"n": 0}):
        pass
    assert "Nothing is there" in cli("ls", url)[2]
