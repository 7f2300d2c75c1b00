"""The Trainer's callbacks cannot replace how it writes or reads a checkpoint, so this overrides its methods."""

from __future__ import annotations

import contextlib
import functools
import json
import os
from pathlib import Path
from typing import Any

import warmstart as ws
from warmstart.api.restoring import Options, restore_from
from warmstart.api.saving import save_queued
from warmstart.distributed.groups import coordinator_for
from warmstart.engine.saver import Saver
from warmstart.errors import MismatchError, UnsupportedError, listing, require
from warmstart.formats.opening import Opened
from warmstart.model.index import Index
from warmstart.stores.local import LocalPath
from warmstart.trainers import folders
from warmstart.trainers.folders import TRAINER_STATE, TRAINING_STATE, WEIGHTS

transformers = require("transformers", "transformers")
dist = require("torch.distributed", "torch")


class CheckpointMixin:
    """Put this before any subclass of Trainer: `class Mine(CheckpointMixin, Seq2SeqTrainer)`.

    Checkpoints become atomic, checksummed and free of pickle, and are written in the background. Set
    `background_saves = False` if a callback's on_save reads the folder.
    """

    background_saves = True
    _held: folders.HeldFiles | None = None

    @functools.cached_property
    def _saver(self) -> Saver:
        return Saver()

    def train(self: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if (
            self.is_deepspeed_enabled
            or self.is_fsdp_enabled
            or getattr(self, "is_distributed_loading_by_transformers", False)
        ):
            raise UnsupportedError("this Trainer saves whole models, alone or under DDP. For FSDP, use warmstart.Run.")
        held = self._held = folders.HeldFiles(self._saver.buffers)
        try:
            if resume_from_checkpoint is True:
                newest = self._on_first_rank(lambda: folders.newest_sound(self.args.output_dir, held))
                resume_from_checkpoint = newest or True
            elif resume_from_checkpoint:
                self._on_first_rank(lambda: folders.verify(Path(resume_from_checkpoint), held))
            return super().train(resume_from_checkpoint, *args, **kwargs)  # type: ignore[misc]
        finally:
            self._release_held()
            self._saver.close()

    def _release_held(self) -> None:
        if self._held is not None:
            self._held.release()
            self._held = None

    def _on_first_rank(self: Any, action: Any) -> Any:
        coordinator = coordinator_for(dist.group.WORLD if self.args.world_size > 1 else None, self.args.ddp_timeout)
        with coordinator.meeting("check of a checkpoint"):
            return coordinator.lead(action)

    def _save_checkpoint(self: Any, model: Any, trial: Any) -> None:
        self._saver.settle()
        if self.hp_search_backend is None and trial is None:
            self.store_flos()
        output_dir, name = self._get_output_dir(trial=trial), f"checkpoint-{self.state.global_step}"
        if self.state.best_global_step:
            best = os.path.join(output_dir, f"checkpoint-{self.state.best_global_step}")
            if self.state.best_global_step == self.state.global_step or os.path.exists(best):
                self.state.best_model_checkpoint = best
        random_states = [ws.RandomState().state_dict()] * self.args.world_size
        if self.args.world_size > 1:
            dist.all_gather_object(random_states, random_states[0])
        if not self.args.should_save:
            return
        draft = folders.begin(output_dir)
        states = self._describe_model(draft)
        self._describe_progress(draft)
        if not self.args.save_only_model:
            states[TRAINING_STATE] = {**self._training_state(), "random": random_states}
        saves = [save_queued(self._saver, state, draft / file) for file, state in states.items()]
        own_files, limit, best = list(states), self.args.save_total_limit, self.state.best_model_checkpoint

        def commit() -> None:
            folders.commit(draft, name, own_files)
            transformers.trainer_utils.rotate_checkpoints(output_dir, limit, best, use_mtime=True)

        committed = self._saver.follow(saves, commit, LocalPath(str(draft.with_name(name))))
        self._saver.raise_unseen(but=[*saves, committed])
        if self.args.push_to_hub or self.control.should_training_stop or not self.background_saves:
            self._saver.wait()
        if self.args.push_to_hub:
            self._push_from_checkpoint(os.path.join(output_dir, name))

    def _describe_model(self: Any, draft: Path) -> dict[str, Any]:
        """Write what from_pretrained needs beside the weights, and return the weights that are left to save."""
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        tokenizer = self.processing_class or getattr(self.data_collator, "tokenizer", None)
        if tokenizer is not None:
            tokenizer.save_pretrained(draft)
        if not hasattr(model, "save_pretrained"):
            return {WEIGHTS: self.model}
        special = getattr(model, "hf_quantizer", None) or getattr(model, "_hf_peft_config_loaded", False)
        if special or not isinstance(model, transformers.PreTrainedModel):  # adapters have a layout of their own
            model.save_pretrained(draft)
            return {}
        model.save_pretrained(draft, state_dict={})
        return {WEIGHTS: model}

    def _describe_progress(self: Any, draft: Path) -> None:
        saved = self.state.stateful_callbacks
        for callback in (*self.callback_handler.callbacks, self.control):
            if isinstance(callback, transformers.trainer_callback.ExportableState):
                name = type(callback).__name__
                saved[name] = (
                    [*saved[name], callback.state()] if isinstance(saved.get(name), list) else callback.state()
                )
        self.state.save_to_json(str(draft / TRAINER_STATE))
        (draft / "training_args.json").write_text(self.args.to_json_string())

    def _training_state(self: Any) -> dict[str, Any]:
        optimizer = self.optimizer
        while type(optimizer).__name__ == "AcceleratedOptimizer":
            optimizer = optimizer.optimizer
        return {
            "optimizer": optimizer,
            "scheduler": self.lr_scheduler,
            "scaler": getattr(self.accelerator, "scaler", None),
        }

    def _load_from_checkpoint(self: Any, checkpoint: str, model: Any = None) -> None:
        """Take the weights from memory where that is all that the inherited method would do."""
        inherited = super()._load_from_checkpoint  # type: ignore[misc]
        index = self._held and self._held.get(Path(checkpoint, WEIGHTS))
        is_stock = inherited.__func__ is transformers.Trainer._load_from_checkpoint
        if index and is_stock and model is None and not _is_of_another_version(checkpoint):
            with contextlib.suppress(MismatchError):  # it has its own rules for what does not fit
                restore_from(self.model, index, Options(cast=True))
                return
        inherited(checkpoint, *([] if model is None else [model]))

    def _load_optimizer_and_scheduler(self: Any, checkpoint: str | None) -> None:
        if (file := _own_state(checkpoint)) is None:
            self._release_held()
            super()._load_optimizer_and_scheduler(checkpoint)  # type: ignore[misc]
            return
        with Opened(file) as on_disk:
            index = (self._held and self._held.get(file)) or on_disk
            cast = _has_other_dtypes(file.parent, self.model)  # then the moments follow, as in the stock Trainer
            for key, live in self._training_state().items():
                if live is not None and (key != "scaler" or index.tree.get(key) is not None):
                    _restore_part(live, index, Options(at=key, cast=cast))
        self._release_held()

    def _load_rng_state(self: Any, checkpoint: str | None) -> None:
        if (file := _own_state(checkpoint)) is None:
            super()._load_rng_state(checkpoint)  # type: ignore[misc]
            return
        states = ws.load(file, select="random.*")["random"]
        ws.RandomState().load_state_dict(states[self.args.process_index % len(states)])

    def _load_best_model(self: Any) -> None:
        self._saver.wait()
        self._on_first_rank(lambda: folders.verify(Path(self.state.best_model_checkpoint)))
        super()._load_best_model()  # type: ignore[misc]


def _restore_part(live: Any, index: Index, options: Options) -> None:
    try:
        restore_from(live, index, options)
    except MismatchError as error:
        report = error.report
        names = [*report.missing, *report.unexpected, *report.mismatched] if report else []
        error.args = (
            f"{index.name} does not fit this Trainer's {options.at}, in {listing(names)}. The model already has the "
            "checkpoint's weights. To go on from those alone, call train() without resume_from_checkpoint.",
        )
        raise


def _has_other_dtypes(folder: Path, model: Any) -> bool:
    if not (folder / WEIGHTS).exists():  # an adapter's
        return False
    with ws.open(folder / WEIGHTS) as weights:
        saved = {name: f"torch.{tensor.dtype}" for name, tensor in weights.tensors.items()}
    return any(name in saved and saved[name] != str(each.dtype) for name, each in model.named_parameters())


def _is_of_another_version(checkpoint: str) -> bool:
    """The Trainer warns of that as it loads."""
    config = Path(checkpoint, "config.json")
    saved = json.loads(config.read_bytes()).get("transformers_version") if config.exists() else None
    return saved not in (None, transformers.__version__)


def _own_state(checkpoint: str | None) -> Path | None:
    return Path(checkpoint, TRAINING_STATE) if checkpoint and Path(checkpoint, TRAINING_STATE).exists() else None


class Trainer(CheckpointMixin, transformers.Trainer):  # type: ignore[misc, name-defined]
    """transformers.Trainer, with checkpoints that are atomic, checksummed, free of pickle and in the background."""
