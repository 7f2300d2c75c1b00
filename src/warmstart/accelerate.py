"""accelerate's Accelerator with our checkpoints: `from warmstart.accelerate import Accelerator`."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import re
from pathlib import Path
from typing import Any

from warmstart.api.loading import load
from warmstart.api.saving import save
from warmstart.core.index import Index
from warmstart.core.tree import as_sequence
from warmstart.errors import MismatchError, UnsupportedError, listing, printable, require, warn
from warmstart.frameworks.data.adoption import what_its_state_loses
from warmstart.frameworks.data.in_state import PreparedLoader
from warmstart.frameworks.data.prepared import follow, is_dispatched, is_prepared
from warmstart.frameworks.data.selection import note_selection, noted_selection
from warmstart.frameworks.rng import RandomState
from warmstart.integrations import values
from warmstart.integrations.trainer_ranks import (
    DraftFolder,
    Restorable,
    TrainerRanks,
    has_dtensors,
    local_folder,
    series_of,
)
from warmstart.ranks.coordinator import SOLO
from warmstart.restoring.restore import Options, Restoring, restore_from
from warmstart.saving import ownership
from warmstart.series import pruning, sealed
from warmstart.series.editing import remove_tree
from warmstart.series.kinds import ACCELERATE, COMMITTED, UNFINISHED
from warmstart.series.names import DRAFT, OF_A_RANK, OF_A_TRAINER, OPTIMIZER, PIECES
from warmstart.stores.local import LocalPath

__all__ = ["Accelerator"]

accelerate = require("accelerate", "accelerate")

_STOCK_FILES = re.compile(r"(optimizer|scheduler|pytorch_model)(_\d+)?\.bin|random_states_\d+\.pkl")


def _weights_file(number: int) -> str:
    return f"model_{number}.safetensors" if number else "model.safetensors"


class Accelerator(accelerate.Accelerator):  # type: ignore[misc,name-defined]
    """An Accelerator whose checkpoints are atomic, checksummed and free of pickle.

    It takes the arguments of accelerate's own. As there, `save_state` returns with its files in place. If you set
    `background_saves = True`, it returns once the state is copied in memory, and the checkpoint is there after
    `wait_for_everyone`, `end_training`, the next `save_state` or `load_state`, or exit.

    Every rank calls `load_state`. The main process may call `save_state` alone, unless the model is sharded or the
    naming is automatic. The other ranks then resume without their own random state.
    """

    background_saves = False
    _unwaited: TrainerRanks | None = None  # the ranks of the last save

    @functools.cached_property
    def _ranks(self) -> TrainerRanks:
        return TrainerRanks()

    def prepare_data_loader(self, data_loader: Any, *args: Any, **options: Any) -> Any:
        """Prepare a loader as accelerate does, with the same `data_loader`, `args` and `options`.

        With `use_stateful_dataloader`, one that torchdata's own state would not resume exactly is given a position of
        warmstart's.
        """
        prepared = super().prepare_data_loader(data_loader, *args, **options)
        note_selection(prepared)
        if is_prepared(prepared) and _is_stateful(prepared):
            loader = prepared.base_dataloader
            if loader.num_workers or is_dispatched(prepared) or what_its_state_loses(loader):
                follow(prepared)
        return prepared

    def _has_own_format(self) -> bool:
        """Tell whether the strategy keeps its state where only its own code can reach it."""
        kind = self.distributed_type.name
        return kind in ("DEEPSPEED", "MEGATRON_LM", "XLA") or (kind == "FSDP" and not self.is_fsdp2)

    def _training_state(self) -> dict[str, Any]:
        parts = {"optimizers": self._optimizers, "schedulers": self._schedulers, "objects": self._custom_objects}
        return {**{name: list(each) for name, each in parts.items()}, "scaler": self.scaler}

    def save_state(self, output_dir: Any = None, safe_serialization: bool = True, **options: Any) -> Path:
        """Save all that was prepared or registered, and return the folder. Hooks are given a hidden one to write to.

        `output_dir` is the folder, unless checkpoints are named automatically. With `safe_serialization=False`, and
        under a strategy with a format of its own, accelerate writes the files, and is given `options`.

        Raises ValueError if an automatically named folder exists already. If an earlier save has failed unseen, that
        failure is raised once this one is under way.
        """
        project, is_sharded = self.project_configuration, any(map(has_dtensors, self._models))
        final = self._next_numbered() if project.automatic_checkpoint_naming else local_folder(output_dir)
        # Otherwise the stock one waits for no other rank, and many programs call it on the main process alone.
        is_together = project.automatic_checkpoint_naming or is_sharded or self._has_own_format()
        if not (is_together or self._is_a_writer):
            self._save_as_another_rank(final, safe_serialization, options)
            return final
        ranks = self._ranks if is_together else TrainerRanks(alone_with=self._ranks.saver)
        with ranks.drafting(final.absolute() / DRAFT, final.absolute()) as draft:
            draft.is_blocking = not self.background_saves
            is_ours = safe_serialization and not self._has_own_format()
            if is_ours and is_sharded:
                is_ours = draft.is_shared and ranks.can_save([self._models, self._training_state()])
            if not is_ours:
                self._let_accelerate_write(draft, safe_serialization, options)
            else:
                self._write(ranks, draft, is_sharded=is_sharded)
                project.iteration += 1
            is_needed_now = ranks.any(draft.is_blocking)  # which also waits for every rank's hooks
        self._unwaited, is_numbered = ranks, project.automatic_checkpoint_naming
        ranks.commit_later(draft, functools.partial(_commit, draft, project.total_limit, is_numbered=is_numbered))
        if is_needed_now:
            self._wait_for_the_save()
        return final

    @property
    def _is_a_writer(self) -> bool:
        on_each_node = self.project_configuration.save_on_each_node
        return bool(self.is_local_main_process if on_each_node else self.is_main_process)

    def _save_as_another_rank(self, final: Path, safe_serialization: bool, options: dict[str, Any]) -> None:
        if not safe_serialization:
            super().save_state(str(final), safe_serialization, **options)
            return
        final.mkdir(parents=True, exist_ok=True)
        self._run_save_hooks([self.get_state_dict(model, unwrap=False) for model in self._models], final)
        save(self._own_state(), final / OF_A_RANK.format(self.process_index))
        self.project_configuration.iteration += 1

    def _run_save_hooks(self, weights: list[Any], folder: Path) -> None:
        for hook in self._save_model_state_pre_hook.values():
            hook(self._models, weights, str(folder))

    def _next_numbered(self) -> Path:
        folder = local_folder(self.project_dir) / "checkpoints" / f"checkpoint_{self.save_iteration}"
        self._ranks.saver.settle()
        if self._ranks.lead(lambda: folder.exists() and ACCELERATE.status(LocalPath(str(folder))) != UNFINISHED):
            raise ValueError(
                f"{printable(folder)} already exists. Resume with load_state(), or set "
                "project_configuration.iteration to the number to go on from."
            )
        return folder

    def _let_accelerate_write(self, draft: DraftFolder, safe_serialization: bool, options: dict[str, Any]) -> None:
        project = self.project_configuration
        is_automatic, project.automatic_checkpoint_naming = project.automatic_checkpoint_naming, False
        try:
            super().save_state(str(draft.folder), safe_serialization, **options)
        finally:
            project.automatic_checkpoint_naming = is_automatic

    def _write(self, ranks: TrainerRanks, draft: DraftFolder, *, is_sharded: bool) -> None:
        weights = [] if is_sharded else [self.get_state_dict(model, unwrap=False) for model in self._models]
        self._run_save_hooks(weights, draft.folder)
        own_states = ranks.gather(self._own_state())
        if is_sharded:
            ranks.save_pieces(draft, {"models": list(self._models), **self._training_state()})
        if not (self.is_main_process or (draft.is_leader and self.project_configuration.save_on_each_node)):
            return
        for number, state in enumerate(weights):
            ranks.save_file(draft, _weights_file(number), state)
        state = {"ranks": own_states} if is_sharded else {"ranks": own_states, **self._training_state()}
        ranks.save_file(draft, OPTIMIZER, state)

    def _own_state(self) -> dict[str, Any]:
        loaders = [PreparedLoader(each).state_dict() if _is_stateful(each) else None for each in self._dataloaders]
        epochs = [getattr(_sampler_of_stream(each), "epoch", None) for each in self._dataloaders]
        state = {"step": self.step, "loaders": loaders, "sampler_epochs": epochs, "random": RandomState().state_dict()}
        selections = [noted_selection(each).state() for each in self._dataloaders]
        return state | {"selections": selections, "processes": self.num_processes, "progress": self._progress()}

    def _progress(self) -> list[float]:
        """Give counters that are equal on all ranks, and that tell one save from the next."""
        firsts: list[Any] = [next(iter(getattr(optimizer, "state", {}).values()), {}) for optimizer in self._optimizers]
        steps: list[Any] = [first.get("step") for first in firsts if isinstance(first, dict)]
        steps += [getattr(getattr(each, "scheduler", each), "last_epoch", None) for each in self._schedulers]
        return [float(step) for step in steps if isinstance(step, (int, float)) or getattr(step, "ndim", None) == 0]

    def load_state(self, input_dir: Any = None, load_kwargs: Any = None, **options: Any) -> None:
        """Verify a checkpoint, ours or a stock one, and restore it.

        `input_dir` is its folder. With automatic naming it may be left out, for the newest sound one. `load_kwargs` and
        `options` go to accelerate for a stock folder. For ours, only `strict` among the `options` counts.

        Raises ValueError if the folder does not exist or none is named, FileNotFoundError if automatic naming finds no
        checkpoint, CorruptError if it is damaged, MismatchError if it does not fit, and UnsupportedError if this
        strategy resumes only from its own files.
        """
        self._wait_for_the_save()
        try:
            folder = self._checked_folder(input_dir)
            if self._ranks.lead((folder / OPTIMIZER).exists):
                self._restore(folder, strict=options.get("strict", True))
            else:
                self._ranks.release()
                super().load_state(str(folder), load_kwargs, **options)
        finally:
            self._ranks.release()

    def _checked_folder(self, input_dir: Any) -> Path:
        project = self.project_configuration
        if input_dir is not None:
            folder = Path(input_dir).expanduser()
            if not self._ranks.lead(folder.is_dir):
                raise ValueError(f"Tried to find {printable(folder)} but folder does not exist")
            if self._ranks.lead(lambda: bool({*os.listdir(folder)} & {*OF_A_TRAINER, DRAFT})):
                self._ranks.check(folder)
            return folder
        if not project.automatic_checkpoint_naming:
            raise ValueError("No input_dir provided and automatic checkpoint naming is disabled.")
        parent = Path(self.project_dir, "checkpoints")
        self._ranks.lead(functools.partial(_clear_unfinished, parent))
        if (newest := self._ranks.newest_sound(parent, ACCELERATE)) is None:
            raise FileNotFoundError(errno.ENOENT, "No checkpoint yet", str(parent))
        project.iteration = max(project.iteration, int(newest.name.rpartition("_")[2]) + 1)
        return newest

    def _restore(self, folder: Path, *, strict: bool) -> None:
        if self._has_own_format():
            raise UnsupportedError(
                f"{printable(folder)} was saved under another strategy, and this one resumes only from its own files."
            )
        ranks, is_in_pieces = self._ranks, (folder / PIECES).is_dir()
        own = self._own_state_in(folder)
        if "selections" not in own or not self._optimizers:  # a script that only evaluates has other loaders
            own["selections"] = [{}] * len(own["loaders"])
        saved = zip(self._dataloaders, own["loaders"], own["selections"])
        own["loaders"] = [_position_for(*each, folder, strict=strict) for each in saved]
        models = [] if is_in_pieces else list(self._models)
        for hook in self._load_model_state_pre_hook.values():
            hook(models, str(folder))
        loose: dict[int, Any] = {}
        if is_in_pieces:
            ranks.restore_pieces(
                folder, lambda index: self._parts_in(index, {"models": list(self._models)}, loose, strict)
            )
        else:
            with ranks.held.opened(folder / OPTIMIZER) as index:
                state, options = self._parts_in(index, {}, loose, strict)
                for number, model in enumerate(models):
                    with ranks.held.opened(folder / _weights_file(number)) as weights:
                        restore_from(model, weights, Options(strict=strict, cast=True))
                restore_from(state, index, options)
        for number, state_dict in loose.items():
            self._custom_objects[number].load_state_dict(state_dict)
        self._take_own_state(own)

    def _parts_in(self, index: Index, models: dict[str, Any], loose: dict[int, Any], strict: bool) -> Restorable:
        """As with the stock one, what was saved and has not been prepared is passed over, except registered objects.

        `loose` gets the saved states of the objects whose own have another form now, for their loaders to judge.
        """
        state, saved = {**models, **self._training_state()}, index.top_level
        counts = {name: len(as_sequence(saved[name])) for name in ("objects", "optimizers", "schedulers")}
        if counts["objects"] != len(state["objects"]):
            raise MismatchError(
                f"{index.name} has {counts['objects']} registered objects, and this Accelerator has "
                f"{len(state['objects'])}. Register the same ones, in the same order. Nothing was changed."
            )
        if state["scaler"] is None or saved["scaler"] is None:
            del state["scaler"]
        ignored = [name for name in saved if name not in state]
        for name in ("optimizers", "schedulers"):
            ignored += [f"{name}.{number}" for number in range(len(state[name]), counts[name])]
            state[name] += [None] * (counts[name] - len(state[name]))
        for number, each in enumerate(self._custom_objects):
            if not Restoring(each, index, Options(at=f"objects.{number}"), SOLO).report().fits:
                loose[number] = _state_for(each, index, number)
                state["objects"][number] = None
                ignored.append(f"objects.{number}")
        return Restorable(state, Options(strict=strict, cast=True, ignore=ignored))

    def _own_state_in(self, folder: Path) -> dict[str, Any]:
        states: list[dict[str, Any]] = load(folder / OPTIMIZER, at="ranks")
        first, rank = states[0], self.process_index
        if first["processes"] != self.num_processes:
            warn(
                f"{printable(folder)} was saved by {first['processes']} processes and is restored on "
                f"{self.num_processes}, so the job will not repeat exactly."
            )
        if first["processes"] == len(states) < self.num_processes:
            self._ranks.restore_random([state["random"] for state in states], rank)
            return {**states[rank % len(states)], "random": RandomState().state_dict()}
        rank %= first["processes"]
        if rank < len(states):
            return states[rank]
        with contextlib.suppress(FileNotFoundError):
            own: dict[str, Any] = load(folder / OF_A_RANK.format(rank))
            if own["progress"] == first["progress"]:
                return own
        warn(
            f"rank {rank} took no part in the save to {printable(folder)}, so it keeps its present random state. For "
            "an exact resume, call save_state on every rank."
        )
        return first | {"random": RandomState().state_dict()}

    def _take_own_state(self, own: dict[str, Any]) -> None:
        self.step = own["step"]
        for loader, state, epoch in zip(self._dataloaders, own["loaders"], own["sampler_epochs"]):
            if state is not None and _is_stateful(loader):
                PreparedLoader(loader).load_state_dict(state)
            if epoch is not None and (sampler := _sampler_of_stream(loader)) is not None:
                sampler.set_epoch(epoch)
        for loader, selection in zip(self._dataloaders, own["selections"]):
            noted_selection(loader).load(selection)
        RandomState().load_state_dict(own["random"])

    def _wait_for_the_save(self) -> None:
        ranks, self._unwaited = self._unwaited, None
        if ranks is not None:
            ranks.wait()

    def wait_for_everyone(self) -> None:
        """Wait for the other processes, and for the checkpoint that is being written."""
        self._wait_for_the_save()
        super().wait_for_everyone()

    def end_training(self) -> None:
        """Wait for the checkpoint that is being written, give its memory back, and end as accelerate does."""
        self._wait_for_the_save()
        self._ranks.saver.close()
        super().end_training()


def _state_for(registered: Any, index: Index, number: int) -> Any:
    node = as_sequence(index.top_level["objects"])[number]
    saved = values.with_live_code(values.read(index, node), registered.state_dict())
    if names := list(values.unbuilt(saved, type(registered).__name__)):
        raise MismatchError(
            f"{index.name}: {listing(names)} cannot be built. Import their classes, or teach them with "
            "warmstart.register_type. Nothing was changed."
        )
    return saved


def _is_stateful(loader: Any) -> bool:
    return bool(getattr(loader, "use_stateful_dataloader", False))


def _position_for(
    loader: Any, saved: dict[str, Any] | None, selection: dict[str, Any], folder: Path, *, strict: bool
) -> dict[str, Any] | None:
    reason = noted_selection(loader).misfit(selection)
    if reason is None and saved is not None and _is_stateful(loader):
        reason = PreparedLoader(loader).misfit(saved)
    if reason is not None and strict:
        raise MismatchError(
            f"{printable(folder)} does not fit a data loader, which {reason}. Go on with the loader as it was. Or "
            "pass strict=False, and it begins anew."
        )
    return saved if reason is None else None


def _sampler_of_stream(loader: Any) -> Any:
    """Give the one kind of sampler that accelerate saves."""
    sampler = loader.get_sampler() if isinstance(loader.dataset, accelerate.data_loader.IterableDatasetShard) else None
    return sampler if isinstance(sampler, accelerate.data_loader.SeedableRandomSampler) else None


def _commit(draft: DraftFolder, limit: int | None, *, is_numbered: bool) -> None:
    final = draft.final
    draft.seal(marked=not draft.files)
    if is_numbered:
        draft.make_way(ACCELERATE, int(final.name.rpartition("_")[2]))
    sealed.commit(draft.folder, final)
    if draft.files:  # the stock load_state would pair the files of an earlier save with the new weights
        others = {*os.listdir(final)} - sealed.checksums_of(final).keys()
        ownership.set_files_aside(LocalPath(str(final)), sorted(filter(_STOCK_FILES.fullmatch, others)))
    if is_numbered and limit is not None:
        series = series_of(final.parent, ACCELERATE)
        pruning.rotate(series, [entry.name for entry in series.having(COMMITTED)], limit, [final.name])


def _clear_unfinished(parent: Path) -> None:
    series = series_of(parent, ACCELERATE)
    for entry in series.having(UNFINISHED):
        remove_tree(series.root.child(entry.name).child(DRAFT))
        series.root.child(entry.name).remove_folder()
