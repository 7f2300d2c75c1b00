"""Takes over our transformers Trainer in a process under check. The check itself saves and resumes it."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from warmstart.checking import trial, window
from warmstart.errors import require
from warmstart.frameworks.torch.kinds import unwrapped
from warmstart.runtime.checked_process import around
from warmstart.runtime.patches import Method

transformers = require("transformers", "transformers")

_real_folders: dict[str, str] = {}  # by their scratch ones. Two Trainers may share their arguments


class _Steps(transformers.TrainerCallback):  # type: ignore[misc,name-defined]
    def __init__(self, trainer: Any) -> None:
        def state() -> dict[str, Any]:
            optimizer = unwrapped(trainer.optimizer)
            return {"model": trainer.model, "optimizer": optimizer, "scheduler": trainer.lr_scheduler}

        def callbacks() -> dict[str, Any]:
            return {type(each).__name__: each for each in trainer.callback_handler.callbacks}

        folder = _real_folders[trainer.args.output_dir]
        self.subject = trial.Subject(folder, state, trainer._ranks.saver.wait, is_a_trainer=True)
        self.subject.holders, self.subject.more_variables = [trainer], callbacks

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        trial.current().subjects.append(self.subject)
        trial.current().note_resume(self.subject, state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        under_way, step = trial.current(), state.global_step
        index = under_way.index_of(step)
        under_way.mark(self.subject, step, window.chance_of(index, index))
        control.should_save |= under_way.is_to_save(self.subject, step)


def take_over(module: Any) -> None:
    around(module.CheckpointMixin, "create_accelerator_and_postprocess", _redirect)
    around(module.CheckpointMixin, "train", _train)


def _redirect(stock: Method, trainer: Any) -> None:
    """This is the first that `__init__` calls, before it makes the folder or a repository on the Hub."""
    arguments = trainer.args
    if arguments.output_dir not in _real_folders:
        real = os.path.abspath(arguments.output_dir)
        arguments.output_dir, arguments.push_to_hub = str(trial.current().scratch_for(real)), False
        _real_folders[arguments.output_dir] = real
    stock()


def _train(stock: Method, trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **options: Any) -> None:
    under_way, scratch = trial.current(), trainer.args.output_dir
    is_named = isinstance(resume_from_checkpoint, (str, Path))
    if under_way.plan.window is not None and under_way.plan.resumes:
        resume_from_checkpoint = os.path.join(scratch, f"checkpoint-{under_way.plan.window.save_step}")
    elif not is_named or Path(resume_from_checkpoint).absolute().is_relative_to(_real_folders[scratch]):
        resume_from_checkpoint = None
    trainer.add_callback(_Steps(trainer))
    stock(resume_from_checkpoint, *args, **options)
    under_way.end()
