import argparse
import collections
import functools
import json
import os
import pathlib
import urllib.parse

import numpy as np
import pytest
from support import cli, need

import warmstart as ws
from warmstart.core import secrets
from warmstart.run.config import differences, recorded

pytestmark = pytest.mark.filterwarnings("error:warmstart")
ONE, OTHER = "Dummy0ne", "Dummy2wo"
NAMES = [
    "token",
    "hf_token",
    "HF_TOKEN_2",
    "hubToken",
    "api_key",
    "apiKey",
    "APIKEY",
    "x-api-key",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "password",
    "PGPASSWORD",
    "db_pass",
    "Authorization",
    "client_secret",
    "wandb_key",
    "use_auth_token",
    "my_service_token",
    "cookie",
]
# Each `@@` stands for a secret.
TEXTS = {
    "https://me:@@@host.example/a?rev=2": "https://<secret>@host.example/a?rev=2",
    "https://@@@host.example/a@main": "https://<secret>@host.example/a@main",
    "s3://id:a/@@@bucket/a": "s3://<secret>@bucket/a",
    "redis://:@@@cache:6379/0": "redis://<secret>@cache:6379/0",
    "me:@@@tcp(db:3306)/a": "<secret>@tcp(db:3306)/a",
    "https://b.example/a?X-Amz-Date=@@&X-Amz-Signature=@@&X-Amz-Expires=9": "https://b.example/a?<secret>",
    "https://b.example/a?X-Goog-Signature=@@": "https://b.example/a?<secret>",
    "https://b.example/a?se=@@&sig=@@": "https://b.example/a?<secret>",
    "sv=2024&se=@@&sig=@@": "<secret>",
    "https://b.example/a?rev=2&token=@@&x=1": "https://b.example/a?rev=2&token=<secret>&x=1",
    "host=db password='a @@' port=1": "host=db password=<secret> port=1",
    "Server=db;Pwd=a;@@;Database=x": "Server=db;Pwd=<secret>;Database=x",
    "AccountName=a;AccountKey=@@==": "AccountName=a;AccountKey=<secret>",
    "password=a=@@": "password=<secret>",
    "train.py --token @@ --lr 3": "train.py --token <secret> --lr 3",
    "HF_TOKEN=@@ train.py --api-key=@@ +db.password=@@": None,
    "docker run --env HF_TOKEN=@@ --env=API_KEY=@@ -u me:@@": None,
    '{"api_key": "@@", "lr": 1}': '{"api_key": <secret>, "lr": 1}',
    "Authorization: Basic @@": "Authorization: <secret>",
    "Bearer @@": "Bearer <secret>",
    "hf_@@@@@@@@": "<secret>",
    "use ghp_@@@@@@@@ or sk-proj-@@@@@@": "use <secret> or <secret>",
    "-----BEGIN RSA PRIVATE KEY-----\n@@\n-----END RSA PRIVATE KEY-----": "<secret>",
    "${oc.env:HF_TOKEN,@@}": "${oc.env:HF_TOKEN,<secret>}",
}
HARMLESS = {
    "max_tokens": 5,
    "pad_token": "PAD",
    "eos_token": "</s>",
    "eos_token_id": 2,
    "tokenizer": "gpt2",
    "token_budget": 10**9,
    "use_auth_token": True,
    "hf_token": None,
    "key": "image",
    "sort_key": "length",
    "think_token": "<think>",
    "ignore_token": -100,
    "special_tokens": ["a"],
    "author": "me",
    "first_pass": "x",
    "password_file": "/run/secrets/db",
    "columns": ["token", "label"],
    "argv": ["--use_auth_token", "--max_tokens", "5", "--pad_token=PAD", "--key", "image"],
    "command": "train.py --use_auth_token True --max_tokens=5 --tokenizer hf_internal_testing",
    "urls": ["http://auth:8080/a@b?rev=2", "hf://org/model@main", "ssh://git@host.example/a", "img:1@sha256:ab"],
    "commit": "0123456789abcdef0123456789abcdef01234567",
}


def check_is_hidden(config_with):
    one, other = recorded(config_with(ONE)), recorded(config_with(OTHER))
    assert ONE not in repr(one) and one == other == secrets.hidden(one)


@pytest.mark.parametrize("name", NAMES)
def test_a_secret_is_known_by_its_name_at_any_depth(name):
    assert recorded({"a": [{name: ONE, "lr": 1}]}) == {"a": [{name: "<secret>", "lr": 1}]}


@pytest.mark.parametrize("text", TEXTS)
def test_a_secret_is_taken_out_of_a_text_and_the_rest_stays(text):
    check_is_hidden(lambda secret: text.replace("@@", secret))
    assert TEXTS[text] in (None, recorded(text.replace("@@", ONE)))


HOLDERS = {
    "branch": lambda secret: {"credentials": {secret: [secret]}},
    "argv": lambda secret: ["train.py", "--token", secret, f"--password=a {secret}", "--lr", "3"],
    "bytes": lambda secret: {"token": secret.encode(), "a": bytearray(f"Bearer {secret}".encode())},
    "path": lambda secret: pathlib.Path(f"s3://me:{secret}@bucket/a"),
    "key": lambda secret: {f"https://me:{secret}@host.example": 1},
    "set": lambda secret: {f"Bearer {secret}", "Bearer", "Bearer:"},
    "array": lambda secret: {"secret": np.frombuffer(secret.encode(), np.uint8)},
    "number": lambda secret: {"password": hash(secret)},
    "random key": lambda secret: {"key": secret * 4},
    "headers": lambda secret: [("X-Api-Key", secret), (b"Cookie", secret.encode())],
    "variables": lambda secret: [{"name": "HF_TOKEN", "value": secret}],
    "named tuple": lambda secret: argparse.Namespace(db=collections.namedtuple("Db", "host password")("a", secret)),
    "parsed URL": lambda secret: urllib.parse.urlsplit(f"https://me:{secret}@host.example/?token={secret}"),
    "partial": lambda secret: functools.partial(print, token=secret),
    "pydantic": lambda secret: {
        "a": need("pydantic").SecretStr(secret),
        "b": need("pydantic").SecretBytes(b"Dummy0ne"),
    },
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_secret_is_hidden_whatever_holds_it(holder):
    check_is_hidden(HOLDERS[holder])


def test_the_environment_is_recorded_without_its_secrets(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", ONE)
    monkeypatch.setenv("RANK", "1")
    assert recorded({name: os.environ[name] for name in ("HF_TOKEN", "RANK")}) == {"HF_TOKEN": "<secret>", "RANK": "1"}
    assert ONE not in str(recorded(os.environ))


def test_the_settings_of_a_model_are_recorded_and_compared():
    assert recorded(HARMLESS) == HARMLESS
    assert "eos_token was" in differences(recorded(HARMLESS), recorded({**HARMLESS, "eos_token": "END"}))


def config_with(secret, host="a"):
    return {"hf_token": secret, "uri": f"https://me:{secret}@{host}.example"}


def resume_and_save(folder, config):
    with ws.Run(folder, {"w": np.ones(1)}, config=config) as run:
        run.save(run.resume() + 1)


def test_no_step_holds_a_secret_and_a_new_one_is_no_change(tmp_path):
    for config in (config_with(ONE), config_with(OTHER), {**config_with(ONE), "hf_token": None, "password": ONE}):
        resume_and_save(tmp_path, config)
    assert not any(b"Dummy" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_the_secrets_in_a_step_of_an_earlier_release_are_not_printed(tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(secrets, "hidden", lambda value: value)
        resume_and_save(tmp_path, config_with(ONE))
    assert json.loads(cli("inspect", tmp_path, "--json")[1])["config"] == recorded(config_with(ONE))
    with pytest.warns(UserWarning, match="uri was") as caught:
        resume_and_save(tmp_path, config_with(OTHER, host="b"))
    assert "Dummy" not in str(caught[0].message) and "hf_token" not in str(caught[0].message)


@pytest.fixture
def hydra_config(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", ONE)
    monkeypatch.setenv("MY_DATA", "/data")
    part = {"login": "${login}", "data": "${oc.env:MY_DATA}"}
    return need("omegaconf").OmegaConf.create({"login": "${oc.env:MY_TOKEN}", "part": part})


def test_a_part_of_an_omegaconf_config_is_saved_without_resolving_a_secret(hydra_config, path):
    ws.save({"config": hydra_config.part}, path)
    assert ONE.encode() not in path.read_bytes() and ONE not in repr(recorded(hydra_config.part))
    restored = ws.restore({"config": type(hydra_config)({"login": "", "data": ""})}, path)["config"]
    assert (restored.login, restored.data) == (ONE, "/data")


def test_lightnings_hyperparameters_are_saved_without_resolving_a_secret(hydra_config, path):
    need("lightning")
    from warmstart.lightning.hyperparameters import storable

    ws.save(storable({"hyper_parameters": hydra_config}), path)
    assert ONE.encode() not in path.read_bytes()
    assert ws.load(path)["hyper_parameters"]["part"]["data"] == "/data"
