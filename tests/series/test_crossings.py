"""Every kind of series with every reader and command, on a disk and in a bucket.

Each test is a column, and `KINDS` has the rows. A cell that is empty has its reason in `EMPTY`.
"""

import dataclasses
import pathlib
import re

import numpy as np
import pytest
import safetensors.numpy
from support import assert_same, s3
from support.commands import run
from support.series import KINDS, LOSS, MIDDLE, NEWEST, OLDEST, STEPS, Kind, copied, files_in, put

import warmstart as ws

NO_METRICS = "the tool records no metrics, so `--best` is refused, which another column checks"
ONE_FILE = "the optimizer is in the same file as the weights"
EMPTY = {
    "best": dict.fromkeys(
        ["feed", "accelerate-stock", "accelerate-ours", "flax", "deepspeed", "files", "folders"], NO_METRICS
    ),
    "optimizer_file": {
        **dict.fromkeys(["run", "lightning-stock", "lightning-ours", "flax", "files"], ONE_FILE),
        "feed": "a feed holds only weights",
    },
}
USERS_FILES = {"notes.txt": b"tried a higher rate", "logs/2026/events.txt": b"started"}


def kinds_for(column):
    return [name for name in KINDS if name not in EMPTY.get(column, ())]


every_kind = pytest.mark.parametrize("made", KINDS, indirect=True)


@dataclasses.dataclass
class Made:
    kind: Kind
    folder: pathlib.Path  # as its tool left it
    weights: dict  # by step
    files: dict  # oldest first
    shared: dict = dataclasses.field(default_factory=dict)  # a copy in each store, for the tests that only read

    @property
    def at(self):
        return ["--at", self.kind.at] if self.kind.at else []

    @property
    def choices(self):
        """Give each way to choose a checkpoint, with the step that it must take."""
        choices = [([], NEWEST), (["--step", OLDEST], OLDEST)]
        if self.kind.metric:
            choices += [(["--best", self.kind.metric], MIDDLE), (["--best", self.kind.metric, "--mode", "max"], OLDEST)]
        return choices

    def name(self, step):
        return self.kind.name.format(step)

    def files_of(self, step):
        return [name for name in self.files if name.split("/")[0] == self.name(step)]

    def copy_to(self, root, changed=()):
        put(self.files | dict(changed), f"{root}/checkpoints")
        return f"{root}/checkpoints"

    def cut_short(self, step, glob):
        path = self.folder / self.name(step)
        file = max(path.glob(glob), key=lambda each: each.stat().st_size) if glob else path
        return {str(file.relative_to(self.folder)): file.read_bytes()[: file.stat().st_size // 2]}

    def check(self, weights, step):
        assert_same(sorted(copied(weights).items()), sorted(self.weights[step].items()))

    def check_path(self, path, step):
        self.check(ws.load(path, at=self.kind.at), step)


@pytest.fixture(scope="session")
def all_made():
    return {}


@pytest.fixture
def made(request, all_made, tmp_path_factory):
    if request.param not in all_made:
        kind, folder = KINDS[request.param], tmp_path_factory.mktemp(request.param) / "checkpoints"
        weights = kind.make(folder)
        assert sorted(weights) == STEPS
        found, age = files_in(str(folder)), {kind.name.format(step): step for step in STEPS}
        files = {name: found[name] for name in sorted(found, key=lambda name: age.get(name.split("/")[0], NEWEST))}
        all_made[request.param] = Made(kind, folder, weights, USERS_FILES | files)
    return all_made[request.param]


@pytest.fixture
def series(made, root, tmp_path_factory):
    """A copy that the test must not change."""
    scheme = root.rpartition("://")[0]
    if scheme not in made.shared:
        made.shared[scheme] = made.copy_to(root if scheme else tmp_path_factory.mktemp("shared"))
    return made.shared[scheme]


@pytest.fixture
def elsewhere(root, port, tmp_path, monkeypatch):
    """A place in the other store than `root`."""
    return str(tmp_path / "elsewhere") if "://" in root else s3.point_at(port, monkeypatch)


def rows_of(report):
    return [(row["name"], row["step"], row["health"]) for row in report["steps"]]


def check_rows(report, made, steps=STEPS, damaged=None):
    right = [(made.name(step), step, "damaged" if step == damaged else "ok") for step in steps]
    right += [(name, NEWEST, "ok") for name in made.kind.links]
    assert sorted(rows_of(report)) == sorted(right)
    assert [row["step"] for row in report["steps"]] == [step for _, step, _ in right]
    assert report["ok"] == (damaged is None)


def test_a_cell_is_empty_only_where_its_reason_holds():
    assert set(EMPTY["best"]) == {name for name, kind in KINDS.items() if kind.metric is None}
    assert set(EMPTY["optimizer_file"]) == {name for name, kind in KINDS.items() if kind.optimizer_file is None}


@every_kind
def test_each_step_opens_by_its_own_name(made, series):
    for step in STEPS:
        made.check_path(f"{series}/{made.name(step)}", step)


@every_kind
def test_load_takes_the_newest(made, series):
    made.check_path(series, NEWEST)


@every_kind
def test_restore_takes_the_newest(made, series):
    live = {name: np.zeros_like(each) for name, each in made.weights[NEWEST].items()}
    ws.restore(live, series, at=made.kind.at)
    made.check(live, NEWEST)


@every_kind
@pytest.mark.parametrize("command", ["ls", "verify"])
def test_ls_and_verify_give_every_step_in_order_with_its_metrics(made, series, command):
    report = run(command, series, "--json")
    check_rows(report, made)
    metrics = {row["name"]: row["metrics"] for row in report["steps"]}
    for step in STEPS:
        if made.kind.metric:
            assert metrics[made.name(step)][made.kind.metric] == LOSS[step]
        else:
            assert metrics[made.name(step)] == {}


@pytest.mark.parametrize(
    ("made", "file"),
    [(name, file) for file in ("weights_file", "optimizer_file") for name in kinds_for(file)],
    indirect=["made"],
)
def test_ls_and_verify_find_a_file_cut_short_in_an_older_step(made, root, file):
    series = made.copy_to(root, made.cut_short(OLDEST, getattr(made.kind, file)))
    for command in ("ls", "verify"):
        check_rows(run(command, series, "--json", code=1), made, damaged=OLDEST)


@every_kind
def test_verify_checks_only_the_chosen_step(made, root):
    series = made.copy_to(root, made.cut_short(OLDEST, made.kind.optimizer_file or made.kind.weights_file))
    run("verify", series, "--step", OLDEST, code=1)
    run("verify", series, "--step", NEWEST)


@pytest.mark.parametrize("made", kinds_for("best"), indirect=True)
def test_verify_checks_only_the_best_step(made, root):
    if made.kind.optimizer_file is None:  # a file that is cut short would take the step's metrics with it
        values = made.weights[OLDEST][max(made.weights[OLDEST], key=len)].tobytes()[:64]
        (name,) = [name for name in made.files_of(OLDEST) if values in made.files[name]]
        damage = {name: made.files[name].replace(values, bytes([values[0] ^ 1]) + values[1:])}
    else:
        damage = made.cut_short(OLDEST, made.kind.optimizer_file)
    series = made.copy_to(root, damage)
    run("verify", series, "--best", made.kind.metric)
    run("verify", series, "--best", made.kind.metric, "--mode", "max", code=1)


@every_kind
def test_inspect_shows_the_chosen_step(made, series):
    for choice, step in made.choices:
        report = run("inspect", series, *choice, *made.at, "--json")
        assert (report["step"], sorted(report["tensors"])) == (step, sorted(made.weights[step])), choice


@every_kind
def test_diff_compares_the_chosen_step(made, series, tmp_path):
    for step, weights in made.weights.items():
        ws.save({made.kind.at: weights} if made.kind.at else weights, tmp_path / f"{step}.safetensors")
    for choice, step in made.choices:
        run("diff", series, tmp_path / f"{step}.safetensors", *choice, *made.at)
    run("diff", series, tmp_path / f"{MIDDLE}.safetensors", *made.at, code=1)


@every_kind
def test_diff_takes_the_step_of_both_series(made, series):
    run("diff", series, made.folder, "--step", OLDEST, *made.at)


@every_kind
def test_convert_writes_the_chosen_step(made, series, path):
    for choice, step in made.choices:
        run("convert", series, path, *choice, *made.at, "--format", "safetensors")
        made.check(safetensors.numpy.load_file(path), step)


@every_kind
def test_a_missing_step_or_metric_is_refused_with_what_there_is(made, series, path):
    for command, *more in (["inspect"], ["verify"], ["diff", series], ["convert", path], ["cp", path]):
        said = run(command, series, *more, "--step", 5, code=2).replace(series, "")
        assert set(STEPS) <= set(map(int, re.findall(r"\d+", said))), said
        said = run(command, series, *more, "--best", "accuracy", code=2).replace(series, "")
        assert "accuracy" in said and (made.kind.metric or "metric") in said
    assert not path.exists()


@every_kind
def test_history_follows_each_step_once(made, series):
    assert run("history", series, *made.at, "--json")["steps"] == STEPS


@every_kind
def test_average_takes_the_last_two_steps(made, series, path):
    run("average", series, "--last", 2, path, *made.at)
    before, after, mean = made.weights[MIDDLE], made.weights[NEWEST], safetensors.numpy.load_file(path)
    assert_same(sorted(mean.items()), sorted((name, (before[name] + after[name]) / 2) for name in after))


@every_kind
def test_cp_carries_the_whole_series_to_the_other_store_once(made, series, elsewhere):
    assert run("cp", series, elsewhere, "--json")["sent_bytes"] > 0
    assert files_in(elsewhere) == made.files
    check_rows(run("ls", elsewhere, "--json"), made)
    made.check_path(elsewhere, NEWEST)
    assert run("cp", series, elsewhere, "--json")["sent_bytes"] == 0


@pytest.mark.parametrize(
    ("made", "option"), [(name, option) for option in ("step", "best") for name in kinds_for(option)], indirect=["made"]
)
def test_cp_carries_the_chosen_step_with_all_its_files(made, series, elsewhere, option):
    target = f"{elsewhere}/{made.name(MIDDLE)}"
    run("cp", series, target, f"--{option}", MIDDLE if option == "step" else made.kind.metric)
    assert files_in(elsewhere) == {name: made.files[name] for name in made.files_of(MIDDLE)}
    made.check_path(target, MIDDLE)


def check_pruning(report, kept):
    assert (report["removed"], report["kept"]) == ([step for step in STEPS if step not in kept], kept)


@every_kind
def test_a_dry_run_of_prune_changes_nothing(made, root):
    series = made.copy_to(root)
    check_pruning(run("prune", series, "--last", 1, "--dry-run", "--json"), [*made.kind.spared, NEWEST])
    assert files_in(series) == made.files


@every_kind
def test_prune_leaves_the_newest_what_the_tool_needs_and_the_users_files(made, root):
    series, kept = made.copy_to(root), [*made.kind.spared, NEWEST]
    check_pruning(run("prune", series, "--last", 1, "--json"), kept)
    gone = [name for step in STEPS if step not in kept for name in made.files_of(step)]
    assert files_in(series) == {name: data for name, data in made.files.items() if name not in gone}
    check_rows(run("verify", series, "--json"), made, kept)


@pytest.mark.parametrize("made", ["deepspeed"], indirect=True)
def test_prune_spares_an_older_tag_that_deepspeed_calls_its_latest(made, root):
    series = made.copy_to(root, {"latest": made.name(OLDEST).encode()})
    check_pruning(run("prune", series, "--last", 1, "--json"), [OLDEST, NEWEST])


@pytest.mark.parametrize("made", ["lightning-stock", "lightning-ours"], indirect=True)
def test_a_last_ckpt_that_is_older_has_its_own_step_and_is_spared(made, root):
    older = made.files[made.name(OLDEST)]
    series = made.copy_to(root, {"last.ckpt": older})
    assert ("last.ckpt", OLDEST, "ok") in rows_of(run("ls", series, "--json"))
    made.check_path(series, NEWEST)
    run("prune", series, "--last", 1)
    assert files_in(series)["last.ckpt"] == older


@pytest.mark.parametrize(
    "made",  # DeepSpeed itself is only in the environment of `make soak`
    [pytest.param(name, marks=[pytest.mark.slow] if name == "deepspeed" else []) for name in KINDS],
    indirect=True,
)
def test_the_tool_itself_resumes_from_what_prune_leaves(made, tmp_path):
    """On a disk only, and without the user's files, because accelerate takes every entry for a checkpoint."""
    folder = tmp_path / "checkpoints"
    put({name: data for name, data in made.files.items() if name not in USERS_FILES}, str(folder))
    run("prune", folder, "--last", 1)
    made.check(made.kind.resume(folder), NEWEST)
