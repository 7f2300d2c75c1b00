"""Watches a job train, to refuse early what a resume would not bring back, and to check one that has been made."""

from __future__ import annotations

from warmstart.frameworks.contracts import Carried
from warmstart.ranks.coordinator import SOLO, Coordinator
from warmstart.run.holder import Holder
from warmstart.run.letting_go import LettingGo
from warmstart.run.loaders import Loaders
from warmstart.run.loop_data import NAME, LoopData
from warmstart.run.outsiders import Outsiders
from warmstart.run.self_check import SelfCheck
from warmstart.saving.capture import capture
from warmstart.saving.content import Content, check_whole


class Watch:
    def __init__(self, holder: Holder, ranks: Coordinator, run_name: str, data: LoopData) -> None:
        self._holder, self._ranks, self._data = holder, ranks, data
        self.outsiders = Outsiders(holder, run_name)
        self.letting_go = LettingGo(holder)
        self.self_check = SelfCheck(holder)
        self.loaders = Loaders(holder)
        self._is_tried = False  # the state is known to be one that can be saved

    def before_resume(self) -> None:
        self.outsiders.pause()
        self.self_check.stop()
        self.letting_go.before_resume()
        self.loaders.before_resume()

    def after_resume(self, *, has_restored: bool) -> None:
        """No object is asked for its state_dict yet, since it may be made only by the first step."""
        if not self._is_tried:
            capture(self._holder.state, takes_lazy=True, skips=object)
        self.letting_go.after_resume(has_restored=has_restored)
        self.loaders.after_resume(has_restored=has_restored)
        self.outsiders.start()

    def end_step(self, *, is_saved: bool, is_in_a_loop: bool) -> Content | None:
        """After the first step, give what the first save is likely to hold."""
        content = None if self._is_tried or is_saved else self._try_a_save(is_in_a_loop)
        self.letting_go.check_is_taken_up()
        self.loaders.end_step()
        self.self_check.end_step(is_saved=is_saved)
        self.outsiders.begin_step()
        return content

    def _try_a_save(self, is_in_a_loop: bool) -> Content:
        """torchdata's own loaders are left out, since asking one for its state can draw random numbers."""
        self._is_tried = True
        if is_in_a_loop:  # a loop of the user's may put its tree in the state only when it saves
            self.letting_go.check(is_saving=False)
        captured = capture(self._holder.state, takes_lazy=True, skips=Carried)
        capture({**self.loaders.positions(), NAME: self._data.for_a_save()})
        content = Content.of(captured.tree, captured.tensors)
        if self._ranks is SOLO:
            check_whole(content)
        return content

    def before_save(self) -> None:
        self._is_tried = True
        self.letting_go.check(is_saving=True)
        self.letting_go.check_is_taken_up()
        self.loaders.end_step()
        self.self_check.end_step(is_saved=True)
        self.outsiders.begin_step()

    def close(self) -> None:
        self.outsiders.close()
        self.loaders.close()
        self.self_check.stop()
