"""Keeps a run's timesheet while a job trains."""

from __future__ import annotations

import contextlib
import io
import time

import msgspec
from msgspec.structs import replace

from warmstart.errors import Error
from warmstart.formats.native.file import NO_TREE
from warmstart.run.writer import RunWriter
from warmstart.saving.background import Saver
from warmstart.series.outcome import Outcome
from warmstart.series.timesheet import TIMESHEET_NAME, Timesheet
from warmstart.stores.local import LocalPath

FAILURES_KEPT = 9
_SHEET_BYTES = 2048  # each is padded to this, so that one write replaces the last
_SLOW_WRITE_S, _PAUSE_FOR_EACH_S = 0.002, 200
_PAUSE_IN_A_BUCKET_S = 60.0


class Timekeeper:
    """Every rank counts, and each leader writes."""

    def __init__(self, writer: RunWriter, saver: Saver) -> None:
        self._writer, self._saver = writer, saver
        self.sheet = Timesheet()
        self._has_begun = False
        self._lap_started = time.monotonic()
        self._file: io.FileIO | None = None
        self._next_write: float | None = None  # None until the job has asked `due`

    def note_resume(self, step: int, last: Timesheet | None, then: Timesheet | None, *, is_from_memory: bool) -> None:
        """`last` is the newest sheet that the run has, and `then` that of the step. Nothing is written yet."""
        sheet = self.sheet if self._has_begun else last or Timesheet()
        if self._has_begun:
            sheet.redone_s += self._lap()
        elif last is not None:
            sheet.restarts += 1
            sheet.restarting_s += 0.0 if last.outcome == "finished" else max(time.time() - last.time, 0.0)
            if last.outcome == "unfinished":
                sheet.failures = [*last.failures, round(last.uptime_s, 3)][-FAILURES_KEPT:]
                sheet.losses = last.losses if is_from_memory else [*last.losses, sheet.failures[-1]][-FAILURES_KEPT:]
        kept_s = 0.0 if then is None else then.training_s
        sheet.redone_s += max(sheet.training_s - kept_s, 0.0)
        sheet.redone_steps += max(sheet.step - step, 0)
        sheet.training_s, sheet.step, sheet.outcome = kept_s, step, "unfinished"
        self.sheet, self._lap_started = sheet, time.monotonic()

    def begin(self) -> None:
        """Training is about to go on."""
        self._has_begun, self.sheet.outcome = True, "unfinished"
        self._next_write = self._next_write or 0.0
        self._write()

    def end_step(self, step: int, *, is_noted: bool) -> float:
        """Give the time since the last step or save."""
        self._has_begun, lap_s = True, self._lap()
        self.sheet.training_s += lap_s
        self.sheet.step = step
        if is_noted:
            self.begin()
        return lap_s

    def end_stall(self) -> float:
        self.sheet.saving_s += (lap_s := self._lap())
        return lap_s

    def _lap(self) -> float:
        started, self._lap_started = self._lap_started, time.monotonic()
        return self._lap_started - started

    def for_a_step(self, outcome: Outcome) -> msgspec.Raw:
        """A job that only saves says nothing of how it spends its time, nor of its end."""
        if self._next_write is None and not self.sheet.time:
            return NO_TREE
        outcome = "finished" if self._next_write is None else outcome
        return msgspec.Raw(msgspec.json.encode(replace(self.sheet, time=time.time(), outcome=outcome, has_steps=False)))

    def note_outcome(self, outcome: Outcome) -> None:
        if self._has_begun and outcome != self.sheet.outcome:
            self.sheet.outcome = outcome
            self._write(is_last=True)

    def _write(self, *, is_last: bool = False) -> None:
        """It is not flushed, as it need only outlive the process. A slow file system gets it less often."""
        writer, started = self._writer, time.monotonic()
        if not writer.is_leader or self._next_write is None or (started < self._next_write and not is_last):
            return
        self.sheet.time, self.sheet.has_steps = time.time(), writer.position is not None and writer.position >= 0
        text, place = msgspec.json.encode(self.sheet), writer.steps.root.child(TIMESHEET_NAME)
        if not isinstance(place, LocalPath):
            self._next_write = started + _PAUSE_IN_A_BUCKET_S
            self._saver.submit(lambda: self._upload(text), None)
            return
        try:
            if self._file is None:
                place.remove()  # which a copy made of links may share
                self._file = io.FileIO(place.path, "x")
                started = time.monotonic()
            self._file.seek(0)
            self._file.write(text.ljust(_SHEET_BYTES))
        except OSError:
            self._next_write = started + _PAUSE_IN_A_BUCKET_S
        if (took_s := time.monotonic() - started) > _SLOW_WRITE_S:
            self._next_write = max(self._next_write, started + _PAUSE_FOR_EACH_S * took_s)

    def _upload(self, text: bytes) -> None:
        with contextlib.suppress(OSError, Error):
            self._writer.steps.root.child(TIMESHEET_NAME).write(text)

    def close(self) -> None:
        file, self._file, self._has_begun, self._next_write = self._file, None, False, None
        if file is not None:
            with contextlib.suppress(OSError):
                file.close()
