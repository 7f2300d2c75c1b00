"""The Trainer's callbacks cannot replace how it writes or reads a checkpoint, so this overrides its methods."""

from __future__ import annotations

import contextlib
import functools
import json
from pathlib import Path
from typing import Any

from warmstart.api.loading import load
from warmstart.core.index import Index
from warmstart.errors import MismatchError, UnsupportedError, listing, printable, require, warn
from warmstart.frameworks.data.selection import Selection, drawn_seed
from warmstart.integrations.trainer_ranks import Restorable, has_dtensors
from warmstart.restoring.restore import Options, restore_from
from warmstart.series import recorded, sealed
from warmstart.series.kinds import TRANSFORMERS
from warmstart.series.names import OPTIMIZER, PIECES, TRAINING_STATE, WEIGHTS
from warmstart.series.opening import Opened
from warmstart.stores.local import LocalPath
from warmstart.transformers import weights
from warmstart.transformers.checkpointing import Saving
from warmstart.transformers.unloaded import Unloaded, write_marks

transformers = require("transformers", "transformers")


class CheckpointMixin(Saving):
    """Makes a Trainer's checkpoints atomic, checksummed and free of pickle, and writes them in the background.

    Put it before any subclass of Trainer, whose arguments it takes: `class Mine(CheckpointMixin, Seq2SeqTrainer)`. The
    other order raises TypeError. A save is waited for if a callback has an on_save, if it is pushed or is the last, or
    if `background_saves` is False.

    A checkpoint's `*.safetensors` files hold only the weights. Its `optimizer.pt` and `scheduler.pt` are a line of
    text, on which the stock Trainer stops, where it would otherwise go on with a fresh optimizer. Adapters and
    quantized models are written by their own `save_pretrained`, before the call returns. Beyond `save_total_limit`, the
    newest checkpoint with finite weights stays.
    """

    _loading_from: Path | None = None  # while the Trainer's own code loads a resume's weights
    _unloaded: Unloaded | None = None
    _drawn_seed: int | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        order = cls.__mro__
        if transformers.Trainer in order and order.index(transformers.Trainer) < order.index(CheckpointMixin):
            raise TypeError(
                f"{cls.__name__} has CheckpointMixin after its Trainer, where it would do nothing. Put it first: "
                f"class {cls.__name__}(CheckpointMixin, ...)."
            )

    @functools.wraps(transformers.Trainer.__init__, assigned=())  # type: ignore[misc]
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        self._drawn_seed = drawn_seed()  # the Trainer now sets its own
        with contextlib.ExitStack() as self._end_of_init:
            super().__init__(*args, **kwargs)
        del self._end_of_init

    def create_accelerator_and_postprocess(self: Any) -> None:
        """Also stop the rest of `__init__` from refusing to save the optimizer of a model that was sharded at load."""
        super().create_accelerator_and_postprocess()  # type: ignore[misc]
        is_sharded = getattr(self.model, "is_distributed_loading_by_transformers", False)
        if is_sharded and not self.args.save_only_model and hasattr(self, "_end_of_init"):
            self.args.save_only_model = True
            self._end_of_init.callback(setattr, self.args, "save_only_model", False)

    def train(self: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Train as the Trainer does, and return once the last checkpoint is committed.

        `resume_from_checkpoint` is a folder, which is verified first, or True for the newest sound one. `args` and
        `kwargs` go to the Trainer. Raises CorruptError if the folder is damaged or none is sound, MismatchError if it
        does not fit or the dataset's split was drawn anew, and UnsupportedError if this strategy resumes only from its
        own files.
        """
        ranks = self._ranks
        try:
            if resume_from_checkpoint is True:
                newest = ranks.newest_sound(Path(self.args.output_dir), TRANSFORMERS)
                resume_from_checkpoint = True if newest is None else str(newest)
            elif resume_from_checkpoint:
                ranks.check(Path(resume_from_checkpoint))
            if isinstance(resume_from_checkpoint, (str, Path)) and self._has_own_format():
                _check_is_in_the_strategys_format(Path(resume_from_checkpoint))
            is_named = isinstance(resume_from_checkpoint, (str, Path))
            self._began_at = recorded.trainer_step(LocalPath(str(resume_from_checkpoint))) if is_named else None
            self._selection = Selection([self.train_dataset], seed=self._drawn_seed)
            if is_named and not self.args.ignore_data_skip:
                self._keep_to_the_split(Path(resume_from_checkpoint))
            result = super().train(resume_from_checkpoint, *args, **kwargs)  # type: ignore[misc]
            ranks.wait()
            return result
        finally:
            ranks.release()
            ranks.saver.close()

    def _keep_to_the_split(self: Any, folder: Path) -> None:
        selections = _selections_in(folder)
        saved = selections[self.args.process_index % len(selections)]
        if (reason := self._selection.misfit(saved)) is not None:
            raise MismatchError(
                f"{printable(folder)} does not fit the train_dataset, which {reason}. Go on with the data as it was. "
                "Or pass ignore_data_skip=True to the TrainingArguments, and the epoch begins anew."
            )
        self._selection.load(saved)

    def _finalize_training(self: Any, *args: Any, **kwargs: Any) -> Any:
        self._ranks.wait()  # it prunes the checkpoints, and calls on_train_end
        return super()._finalize_training(*args, **kwargs)  # type: ignore[misc]

    def _load_from_checkpoint(self: Any, checkpoint: str, model: Any = None) -> None:
        folder = Path(checkpoint)
        self._unloaded = None
        if (folder / PIECES).is_dir():
            return  # the weights come with the optimizer, which does not exist yet
        is_stock = self._is_stock("_load_from_checkpoint")
        if not (is_stock and self._load_weights(folder)):
            self._let_the_trainer_load(checkpoint, *([] if model is None else [model]))
        if self._unloaded is not None and not is_stock and not self._unloaded.are_all:
            self._unloaded = None  # the subclass may load the rest
        if self._unloaded is not None:
            self._unloaded.refuse_another_model()

    def _let_the_trainer_load(self: Any, checkpoint: str, *model: Any) -> None:
        """Note what it leaves unloaded. It does not say so of an adapter, whose parameters are watched instead."""
        bare = self._bare_model
        is_watched = hasattr(bare, "peft_config") and not (self.is_fsdp_enabled or self._has_own_format())
        before = write_marks(bare) if is_watched and self._is_stock("_load_from_checkpoint") else {}
        self._loading_from = Path(checkpoint)
        try:
            super()._load_from_checkpoint(checkpoint, *model)  # type: ignore[misc]
        finally:
            self._loading_from = None
        if before and self._unloaded is None:
            untouched = [name for name, mark in write_marks(bare).items() if before.get(name) == mark]
            self._unloaded = Unloaded.of(bare, Path(checkpoint), untouched)

    def _issue_warnings_after_load(self: Any, result: Any) -> None:
        if self._loading_from is not None:
            self._unloaded = Unloaded.of(self.model, self._loading_from, result.missing_keys, result.unexpected_keys)
        if hasattr(self.model, "_keys_to_ignore_on_save") or not result.missing_keys:  # or the Trainer's own fails
            super()._issue_warnings_after_load(result)  # type: ignore[misc]
        else:
            warn(f"the checkpoint has no weights for {listing(result.missing_keys)}.")

    def _load_weights(self: Any, folder: Path) -> bool:
        """False: the Trainer is to load them, by its own rules for what does not fit."""
        model, is_sharded = self._bare_model, has_dtensors(self.model)
        if self._has_own_format() or not weights.is_plain(model):
            return False
        has_ours = sealed.is_ours(folder) and (folder / WEIGHTS).exists()
        if has_ours and (is_sharded or not _is_of_another_version(folder)):
            hidden = getattr(model, "_keys_to_ignore_on_save", None) or ()
            with self._ranks.held.opened(folder / WEIGHTS) as index:
                try:
                    restore_from(self.model, index, Options(cast=True, ignore=list(hidden)))
                    return True
                except MismatchError:
                    if is_sharded and not weights.is_converted(model):
                        raise
        if not weights.is_converted(model) or not any(folder.glob("model*.safetensors")):
            return False
        self._unloaded = weights.load_converted(model, folder)
        return True

    def _load_optimizer_and_scheduler(self: Any, checkpoint: str | None) -> None:
        ranks = self._ranks
        if checkpoint and Path(checkpoint, PIECES).is_dir():
            ranks.restore_pieces(Path(checkpoint), self._parts_of_pieces)
        elif (file := _optimizer_file(checkpoint)) is not None:
            with ranks.held.opened(file) as index:
                cast = _has_other_dtypes(file.parent, self.model)  # then the moments follow, as in the stock Trainer
                for key, live in self._parts_in(index).items():
                    _restore_part(live, index, Options(at=key, cast=cast))
        else:
            ranks.release()
            super()._load_optimizer_and_scheduler(checkpoint)  # type: ignore[misc]
        ranks.release()
        if checkpoint and self._unloaded is not None:
            self._unloaded.refuse_those_of(self.optimizer)

    def _parts_in(self: Any, index: Index) -> dict[str, Any]:
        live = self._training_state()
        return {key: part for key, part in live.items() if part is not None and index.top_level.get(key) is not None}

    def _parts_of_pieces(self: Any, index: Index) -> Restorable:
        state = {"model": self.model, **self._parts_in(index)}
        ignored = [key for key in index.top_level if key not in state]
        return Restorable(state, Options(cast=True, ignore=ignored))

    def _load_rng_state(self: Any, checkpoint: str | None) -> None:
        if not checkpoint or not Path(checkpoint, TRAINING_STATE).exists():
            super()._load_rng_state(checkpoint)  # type: ignore[misc]
            return
        states = load(Path(checkpoint, TRAINING_STATE), select="random.*")["random"]
        self._ranks.restore_random(states, self.args.process_index)

    def _load_best_model(self: Any) -> None:
        ranks, folder = self._ranks, Path(self.state.best_model_checkpoint)
        ranks.wait()
        try:
            ranks.check(folder)
            if (folder / PIECES).is_dir():
                ranks.restore_pieces(folder, lambda index: Restorable(self.model, Options(at="model", cast=True)))
            elif not (self._is_stock("_load_best_model") and self._load_weights(folder)):
                super()._load_best_model()  # type: ignore[misc]
        finally:
            ranks.release()


def _check_is_in_the_strategys_format(folder: Path) -> None:
    if (folder / PIECES).is_dir() or _optimizer_file(str(folder)) is not None:
        raise UnsupportedError(
            f"{printable(folder)} was saved under another strategy, and this one resumes only from its own files. To "
            "go on from the weights alone, load them with from_pretrained, and call train() without a checkpoint."
        )


def _selections_in(folder: Path) -> list[dict[str, Any]]:
    """Give each rank's, or an empty one for a checkpoint that has none."""
    if not (folder / TRAINING_STATE).exists():
        return [{}]
    with Opened(folder / TRAINING_STATE) as index:
        has_any = "selections" in index.top_level
    return list(load(folder / TRAINING_STATE, at="selections")) if has_any else [{}]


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
    with Opened(folder / WEIGHTS) as index:
        saved = {name: f"torch.{tensor.dtype}" for name, tensor in index.tensors.items()}
    return any(name in saved and saved[name] != str(each.dtype) for name, each in model.named_parameters())


def _is_of_another_version(folder: Path) -> bool:
    """The Trainer warns of that as it loads."""
    with contextlib.suppress(FileNotFoundError):
        saved = json.loads((folder / "config.json").read_bytes()).get("transformers_version")
        return saved not in (None, transformers.__version__)
    return False


def _optimizer_file(checkpoint: str | None) -> Path | None:
    if checkpoint and Path(checkpoint, OPTIMIZER).exists():
        return Path(checkpoint, OPTIMIZER)
    if checkpoint and Path(checkpoint, TRAINING_STATE).exists():
        with Opened(Path(checkpoint, TRAINING_STATE)) as index:
            if "optimizer" in index.top_level:  # where earlier releases put it
                return Path(checkpoint, TRAINING_STATE)
    return None


class Trainer(CheckpointMixin, transformers.Trainer):  # type: ignore[misc, name-defined]
    """transformers.Trainer, with checkpoints that are atomic, checksummed, free of pickle and in the background."""
