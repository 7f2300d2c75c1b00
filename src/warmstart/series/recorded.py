"""What other tools record of their checkpoints: steps, metrics, the best and the latest."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from warmstart.core.dtype import to_numpy
from warmstart.core.index import Index
from warmstart.core.limits import MAX_HEADER_BYTES
from warmstart.core.tree import children
from warmstart.engine.gather import Gatherer
from warmstart.engine.reader import Reader
from warmstart.errors import CorruptError, Error, listing, parsing, printable
from warmstart.formats.contracts import FolderListing
from warmstart.formats.model_files import has_weights
from warmstart.formats.native.folder_index import INDEX_NAME, check_inside
from warmstart.formats.opening import OpenedAsNamed
from warmstart.keep import _mode_by_name
from warmstart.series.names import LATEST, NOT_FINITE, TRAINER_STATE
from warmstart.stores.paths import ReadablePath

Metrics = dict[str, Any]
_LONGEST_TAG_BYTES = 300
_MEGATRONS_LATEST = "latest_checkpointed_iteration.txt"
_TIMINGS = ("_runtime", "_per_second", "_time")


def small_file(place: ReadablePath) -> bytes:
    return place.read_with(lambda source: bytes(source.read(0, min(source.size_bytes, MAX_HEADER_BYTES))))


def _text(place: ReadablePath) -> str:
    return small_file(place).decode("utf-8-sig", "replace").strip()


def latest(folder: FolderListing) -> str | None:
    """Name the folder that a file `latest` points to. Tools other than DeepSpeed keep other things in one."""
    if _MEGATRONS_LATEST in folder.files and any(re.fullmatch(r"iter_\d{7,}|release", each) for each in folder.folders):
        return _megatrons_latest(folder)
    if LATEST not in folder.files or not folder.folders or folder.entries[LATEST].size_bytes > _LONGEST_TAG_BYTES:
        return None
    tag = _text(folder.place.child(LATEST)).removeprefix("./").rstrip("/")  # DeepSpeed joins it to the folder's path
    is_deepspeeds = any(name.startswith(("global_step", "zero_to_fp32")) for name in folder.entries)
    if tag not in folder.folders and not is_deepspeeds and has_weights(folder.files):
        return None
    check_inside(tag, f"{folder.name}/{LATEST}")
    if not folder.place.child(tag).is_folder():
        raise CorruptError(
            f"{folder.name}: its file `latest` names {printable(tag)!r}, which is not there. Open one of: "
            f"{listing(folder.folders)}."
        )
    return tag


def _megatrons_latest(folder: FolderListing) -> str:
    """Megatron writes this file once a save is whole, so a later folder may be half written."""
    text = _text(folder.place.child(_MEGATRONS_LATEST))[:_LONGEST_TAG_BYTES]
    name = f"iter_{int(text):07}" if text.isdecimal() else text
    if name not in folder.folders:
        raise CorruptError(
            f"{folder.name}: its {_MEGATRONS_LATEST} names {printable(name)!r}, which is not there. Open one of: "
            f"{listing(folder.folders)}."
        )
    return name


def pointers(folder: FolderListing) -> dict[str, str]:
    """Read the small files in which other tools name their latest or best checkpoint, or give its step."""
    names = [name for name in folder.files if re.fullmatch(r"(latest|last|best)(_\w+)?(\.txt)?", name)]
    names = [name for name in names if 0 < folder.entries[name].size_bytes <= _LONGEST_TAG_BYTES]
    return {name: _last_parts(_text(folder.place.child(name)))[0] for name in names}


@contextlib.contextmanager
def _if_readable(place: ReadablePath) -> Iterator[None]:
    """Damage is for `verify` to report."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, Error), parsing(place.name, "its record"):
        yield


def _json(place: ReadablePath) -> Any:
    return json.loads(small_file(place))


def _last_parts(path: str) -> list[str]:
    """Give the names in a path that may be an entry's. The rest may be from the machine that saved it."""
    *folders, last = re.split(r"[/\\]", path.rstrip("/\\"))
    return [last, *(name for name in folders if "=" in name)]


def global_step(index: Index) -> int | None:
    step = dict(children(index.tree)).get("global_step")
    return step if type(step) is int else None


def trainer_step(folder: ReadablePath) -> int | None:
    with _if_readable(folder):
        return int(_json(folder.child(TRAINER_STATE))["global_step"])
    return None


def trainer_interval(folder: ReadablePath) -> int | None:
    with _if_readable(folder):
        return int(_json(folder.child(TRAINER_STATE))["save_steps"])
    return None


def trainer_metrics(folder: ReadablePath, step: int) -> Metrics:
    with _if_readable(folder):
        logged = [each for each in _json(folder.child(TRAINER_STATE))["log_history"] if each.get("step") == step]
        values = {name: value for each in logged for name, value in each.items() if not name.endswith(_TIMINGS)}
        return {name: value for name, value in values.items() if name.endswith("loss") or name.startswith("eval_")}
    return {}


def trainer_descends(later: ReadablePath, earlier: ReadablePath) -> bool | None:
    """A checkpoint has the losses and rates that were logged on the way to it."""
    with _if_readable(later):
        logs = [_json(folder.child(TRAINER_STATE))["log_history"] for folder in (later, earlier)]
        after, before = ([repr(sorted(each.items())) for each in log if "loss" in each] for log in logs)
        return after[: len(before)] == before if before else None
    return None


def not_finite(folder: ReadablePath) -> int:
    with contextlib.suppress(OSError), _if_readable(folder):
        return int(_json(folder.child(NOT_FINITE))["bytes"])
    return 0


def trainer_best(newest: ReadablePath) -> list[str]:
    with _if_readable(newest):
        return _last_parts(_json(newest.child(TRAINER_STATE))["best_model_checkpoint"])
    return []


def orbax_metrics(folder: ReadablePath, step: int) -> Metrics:
    with _if_readable(folder):
        return dict(_json(folder.child("metrics").child("metrics")))
    return {}


def lightning_file(place: ReadablePath) -> ReadablePath | None:
    """Each slash in the name of a metric makes a folder, as in epoch=1-val/loss=0.2.ckpt."""
    if place.base_name.endswith(".ckpt"):
        return place
    names = list(place.entries()) if place.is_folder() else []
    return lightning_file(place.child(names[0])) if len(names) == 1 and "=" in names[0] else None


def _lightning_checkpoint(place: ReadablePath) -> OpenedAsNamed:
    """A sharded one is a folder: ours, or Lightning's with all but the tensors in a file of its own."""
    place = lightning_file(place) or place
    if place.is_folder():
        inner = (INDEX_NAME, "meta.pt", "checkpoint/mp_rank_00_model_states.pt")
        place = next((place.child(name) for name in inner if place.child(name).is_file()), place)
    return OpenedAsNamed(place)


def lightning_step(place: ReadablePath) -> int | None:
    if lightning_file(place) is None:
        return None
    with _lightning_checkpoint(place) as index:
        step = global_step(index)
    epoch = re.search(r"\bepoch=(\d{1,18})", place.base_name)
    return int(epoch[1]) if step is None and epoch else step


def _keepers(index: Index) -> list[Any]:
    """Give the state of each ModelCheckpoint that monitors a metric."""
    tree: Any = index.tree
    return [state for name, state in tree["callbacks"].items() if "best_model_path" in state and state["monitor"]]


def _metrics_in(name: str) -> Metrics:
    return {key: float(text) for key, text in re.findall(r"([A-Za-z_]\w*)=(-?\d+\.\d+)", name)}


def lightning_metrics(place: ReadablePath, step: int) -> Metrics:
    """A name has them rounded, and their callback exactly. Damage nearby must not hide that this one was the best."""
    metrics = _metrics_in(place.base_name)
    with _if_readable(place), _lightning_checkpoint(place) as index:
        for keeper in _keepers(index):
            for path, score in keeper["best_k_models"].items():
                if place.base_name in _last_parts(path):
                    data = b"".join(map(bytes, Gatherer(Reader(index, verify=False)).chunks(score)))
                    metrics[keeper["monitor"]] = float(np.frombuffer(data, to_numpy(score.dtype))[0])
    return metrics


def lightning_best(newest: ReadablePath) -> list[str]:
    with _if_readable(newest), _lightning_checkpoint(newest) as index:
        if keepers := _keepers(index):
            return [part for keeper in keepers for part in _last_parts(keeper["best_model_path"])]
    return _best_by_names(list(newest.parent().entries()))


def _best_by_names(names: list[str]) -> list[str]:
    """Under save_weights_only the callback's state is not saved, and only the names have the scores."""
    scores: dict[str, list[tuple[float, str]]] = {}
    for name in names:
        for metric, value in _metrics_in(name).items():
            scores.setdefault(metric, []).append((value, name))
    ends = {"min": [min], "max": [max], None: [min, max]}
    return [end(each)[1] for metric, each in scores.items() for end in ends[_mode_by_name(metric)]]
