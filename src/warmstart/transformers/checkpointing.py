"""How a Trainer saves: its own `_save_checkpoint` runs into a hidden folder, and we take over the large files."""

from __future__ import annotations

import contextlib
import functools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from warmstart.api.converting import convert
from warmstart.errors import UnsupportedError, printable, require, warn
from warmstart.frameworks.data.selection import Selection
from warmstart.frameworks.rng import RandomState
from warmstart.frameworks.torch.kinds import unwrapped
from warmstart.integrations.trainer_ranks import DraftFolder, TrainerRanks, has_dtensors, local_folder, series_of
from warmstart.series import pruning, sealed
from warmstart.series.kinds import TRANSFORMERS
from warmstart.series.names import CHECKSUMS, DRAFT, OPTIMIZER, PIECES, TRAINER_STATE, TRAINING_STATE, WEIGHTS
from warmstart.transformers import weights

transformers = require("transformers", "transformers")

# Without both of these the stock Trainer would go on with a fresh optimizer, and say nothing.
STOCK_FILES = ("optimizer.pt", "scheduler.pt")
_NOTICE = "not a pickle. Resume this folder with warmstart.transformers.Trainer.\n"
_UPLOAD_SWITCHES = {"WandbCallback": "_log_model", "MLflowCallback": "_log_artifacts"}


class Saving:
    background_saves = True
    _draft: DraftFolder | None = None
    _writes_its_own = False  # under the strategy of the save in hand
    _is_in_pieces = _joins_the_pieces = False
    _began_at: int | None = None  # the step that this training has resumed from, until its first save
    _after_callbacks: contextlib.ExitStack | None = None
    _selection = Selection([])  # of the training's dataset

    @functools.cached_property
    def _ranks(self) -> TrainerRanks:
        return TrainerRanks()

    @functools.cached_property
    def _saved_folders(self) -> set[Path]:
        return set()

    @property
    def _bare_model(self: Any) -> Any:
        return self.accelerator.unwrap_model(self.model, keep_torch_compile=False)

    def _is_stock(self, *names: str) -> bool:
        """Tell whether only we have overridden these methods."""
        owners = [kind for kind in type(self).__mro__ if vars(kind).keys() & names]
        return all(kind is transformers.Trainer or kind.__module__.startswith("warmstart.") for kind in owners)

    def _has_own_format(self: Any) -> bool:
        """Tell whether the strategy keeps its state where only its own code can reach it."""
        is_first_fsdp = self.is_fsdp_enabled and self.accelerator.state.fsdp_plugin.fsdp_version != 2
        is_remote = transformers.utils.is_torch_xla_available() or transformers.utils.is_sagemaker_mp_enabled()
        return bool(self.is_deepspeed_enabled or is_first_fsdp or is_remote)

    def _get_output_dir(self: Any, trial: Any) -> str:
        if self._draft is not None:
            return str(self._draft.folder.parent)
        return str(super()._get_output_dir(trial))  # type: ignore[misc]

    def _save_checkpoint(self: Any, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        output_dir, name = local_folder(self._get_output_dir(trial)), f"checkpoint-{self.state.global_step}"
        hidden = output_dir.absolute() / DRAFT
        with self._ranks.drafting(hidden / name, output_dir.absolute() / name, hidden) as draft:
            is_sharded = has_dtensors(self.model)
            self._is_in_pieces = is_sharded and not self._has_own_format() and self._takes_the_pieces(draft)
            self._writes_its_own = self._has_own_format() or (is_sharded and not self._is_in_pieces)
            self._joins_the_pieces = False
            try:
                self._draft = draft
                super()._save_checkpoint(model, trial, *args, **kwargs)  # type: ignore[misc]
            finally:
                self._draft = None
            self._name_the_best(output_dir)
            is_needed_now = self._ranks.any(self._is_needed_now())  # which also waits for every rank's own files
        self._ranks.commit_later(draft, self._commit_of(draft))
        if is_needed_now:
            self._ranks.wait()
            if self._after_callbacks is not None:
                self._after_callbacks.enter_context(self._accepting_changes(draft.final))
        if self.args.push_to_hub:
            self._push_from_checkpoint(str(output_dir / name))

    def _takes_the_pieces(self: Any, draft: DraftFolder) -> bool:
        """Tell whether we save a sharded model. Of one with adapters, the Trainer's FSDP code saves only those."""
        state = {"model": self.model, **self._training_state()}
        if self.is_fsdp_enabled or self.args.save_only_model:
            is_plain = weights.is_plain(self._bare_model) and self._is_stock("_save_optimizer_and_scheduler")
            return is_plain and draft.is_shared and self._ranks.can_save(state)
        if not draft.is_shared:  # and the Trainer's own code would save only rank 0's part of the optimizer
            raise UnsupportedError(
                f"{printable(draft.final.parent)} is not one folder for all ranks, as this sharded model's optimizer "
                "needs. Use a shared output_dir, or save_only_model=True."
            )
        return True

    def _name_the_best(self: Any, output_dir: Path) -> None:
        """The Trainer has looked for it among the drafts."""
        step = self.state.best_global_step
        if step and (step == self.state.global_step or (output_dir / f"checkpoint-{step}").exists()):
            self.state.best_model_checkpoint = os.path.join(output_dir, f"checkpoint-{step}")

    def _is_needed_now(self: Any) -> bool:
        """Tell whether anything may look for the checkpoint as soon as this call has returned."""
        if self.args.push_to_hub or self.control.should_training_stop or not self.background_saves:
            return True
        ahead_of_us = type(self).__mro__[: type(self).__mro__.index(Saving)]
        is_wrapped = any("_save_checkpoint" in vars(kind) for kind in ahead_of_us)
        return is_wrapped or any(map(_may_read_the_folder, self.callback_handler.callbacks))

    def _commit_of(self: Any, draft: DraftFolder) -> Callable[[], None]:
        best, limit = self.state.best_model_checkpoint, self.args.save_total_limit
        arguments, is_saved_again = self.args.to_json_string(), draft.final in self._saved_folders
        self._saved_folders.add(draft.final)
        joins_the_pieces, step = self._joins_the_pieces, self.state.global_step
        last_kept = step if self._began_at is None else min(self._began_at, step)
        self._began_at = None

        def commit() -> None:
            if joins_the_pieces:
                convert(draft.folder / PIECES, draft.folder / WEIGHTS, at="model")
                draft.files.append(WEIGHTS)
            _finish(draft, best, arguments)
            draft.make_way(TRANSFORMERS, last_kept)
            _commit(draft, is_saved_again)
            _rotate(draft.final, limit, best)

        return commit

    def _push_from_checkpoint(self: Any, *args: Any, **kwargs: Any) -> None:
        if self._draft is None:
            super()._push_from_checkpoint(*args, **kwargs)  # type: ignore[misc]

    def _is_ours_to_write(self, output_dir: str | None) -> bool:
        is_the_draft = self._draft is not None and output_dir is not None and Path(output_dir) == self._draft.folder
        return is_the_draft and not self._writes_its_own

    @property
    def _is_the_writer(self: Any) -> bool:
        return bool(self.args.should_save and self._draft.is_leader)

    def save_model(self: Any, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save as the Trainer does, but write a checkpoint's weights in the background, with checksums."""
        if not self._is_ours_to_write(output_dir):
            if self._draft is None:
                self._ranks.saver.settle()  # a push that follows takes the checkpoints along
            with self._accepting_changes(Path(output_dir or self.args.output_dir)):
                return super().save_model(output_dir, _internal_call)  # type: ignore[misc,no-any-return]
        model, draft = self._bare_model, self._draft
        is_converted = weights.is_converted(model)
        if self._is_in_pieces:
            self._ranks.save_pieces(draft, {"model": self.model, **self._training_state()})
        is_ours = weights.is_plain(model) and self._is_stock("save_model", "_save")
        if not is_ours or (self._is_in_pieces and is_converted):
            return super().save_model(output_dir, _internal_call)  # type: ignore[misc,no-any-return]
        if self._is_the_writer:
            self._describe_model(model, draft.folder)
            if not self._is_in_pieces:
                is_pretrained = isinstance(model, transformers.PreTrainedModel)
                state = weights.as_stored(model, is_converted=is_converted) if is_pretrained else self.model
                self._ranks.save_file(draft, WEIGHTS, state)
            elif not self.is_fsdp_enabled or "FULL" in str(self.accelerator.state.fsdp_plugin.state_dict_type):
                self._joins_the_pieces = True
        return None

    def _accepting_changes(self: Any, folder: Path) -> contextlib.AbstractContextManager[None]:
        is_checkpoint = self.args.should_save and sealed.is_ours(folder) and (folder / CHECKSUMS).exists()
        return sealed.accepting_changes(folder) if is_checkpoint else contextlib.nullcontext()

    def _maybe_log_save_evaluate(self: Any, *args: Any, **kwargs: Any) -> Any:
        """This saves, and then calls each callback's on_save, which may write over the checkpoint's files."""
        try:
            with contextlib.ExitStack() as self._after_callbacks:
                return super()._maybe_log_save_evaluate(*args, **kwargs)  # type: ignore[misc]
        finally:
            self._after_callbacks = None

    def _describe_model(self: Any, model: Any, folder: Path) -> None:
        """Write what from_pretrained needs beside the weights."""
        tokenizer = self.processing_class or getattr(self.data_collator, "tokenizer", None)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        if isinstance(model, transformers.PreTrainedModel):
            weights.describe(model, folder)

    def _training_state(self: Any) -> dict[str, Any]:
        if self._draft is not None and self.args.save_only_model:
            return {}
        scaler = getattr(self.accelerator, "scaler", None)
        return {"optimizer": unwrapped(self.optimizer), "scheduler": self.lr_scheduler, "scaler": scaler}

    def _save_optimizer_and_scheduler(self: Any, output_dir: str) -> None:
        inherited = super()._save_optimizer_and_scheduler  # type: ignore[misc]
        if not self._is_ours_to_write(output_dir) or not self._is_stock("_save_optimizer_and_scheduler"):
            return inherited(output_dir)  # type: ignore[no-any-return]
        if not self._is_the_writer:
            return None
        try:
            if not self._is_in_pieces:
                self._ranks.save_file(self._draft, OPTIMIZER, self._training_state())
        except UnsupportedError as error:
            warn(f"the Trainer pickles this optimizer itself, before the call returns, because {error}")
            return inherited(output_dir)  # type: ignore[no-any-return]
        for name in STOCK_FILES:
            Path(output_dir, name).write_text(_NOTICE)
        return None

    def _save_scaler(self: Any, output_dir: str) -> None:
        if not self._is_ours_to_write(output_dir) or not {*self._draft.files} & {OPTIMIZER, PIECES}:
            super()._save_scaler(output_dir)  # type: ignore[misc]

    def _save_rng_state(self: Any, output_dir: str) -> None:
        if not self._is_ours_to_write(output_dir) or not self._is_stock("_save_rng_state"):
            return super()._save_rng_state(output_dir)  # type: ignore[misc,no-any-return]
        states = self._ranks.gather(RandomState().state_dict())
        selections = self._ranks.gather(self._selection.state())
        if self._is_the_writer:
            self._ranks.save_file(self._draft, TRAINING_STATE, {"random": states, "selections": selections})
        return None


def _may_read_the_folder(callback: Any) -> bool:
    if type(callback).on_save is transformers.TrainerCallback.on_save:
        return False
    switch = getattr(callback, _UPLOAD_SWITCHES.get(type(callback).__name__, ""), True)
    return bool(getattr(switch, "is_enabled", switch))


def _finish(draft: DraftFolder, best: str | None, arguments: str) -> None:
    folder = draft.folder
    if (folder / TRAINER_STATE).exists():
        state = json.loads((folder / TRAINER_STATE).read_bytes()) | {"best_model_checkpoint": best}
        (folder / TRAINER_STATE).write_text(json.dumps(state, indent=2, sort_keys=True) + "\n")
        (folder / "training_args.bin").unlink(missing_ok=True)
        (folder / "training_args.json").write_text(arguments)
    draft.seal()


def _rotate(newest: Path, limit: int | None, best: str | None) -> None:
    """In the Trainer's own order, but whole: half of a folder would pass for a new one, and put a sound one out."""
    if limit is not None and limit > 0:
        by_age = transformers.trainer_utils.sort_checkpoints(str(newest.parent), use_mtime=True)
        spared = [newest.name, Path(best or newest).name]
        pruning.rotate(series_of(newest.parent, TRANSFORMERS), [Path(each).name for each in by_age], limit, spared)


def _commit(draft: DraftFolder, is_saved_again: bool) -> None:
    final = draft.final
    has_another = final.exists() and not is_saved_again and set(os.listdir(draft.folder)) & set(os.listdir(final))
    if final.is_symlink() or has_another:
        aside = series_of(final.parent, TRANSFORMERS).set_aside(final.name, "superseded")
        warn(f"{printable(final)} was already there, and is now {aside}.")
    sealed.commit(draft.folder, final)
