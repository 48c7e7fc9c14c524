"""Fixtures for the tests of training."""

from dataclasses import dataclass, field

import pytest

from longplay.scorers import fitters


@dataclass
class FitRecorder:
    """The scorer fits that have run, as (name, is_refit). The fit at `interrupt_index` raises `Interrupt` instead."""

    class Interrupt(BaseException):
        """Stands for Ctrl-C."""

    fits: list[tuple[str, bool]] = field(default_factory=list)
    interrupt_index: int | None = None


@pytest.fixture
def fit_recorder(monkeypatch):
    recorder = FitRecorder()
    run_fit = fitters._run_fit_task

    def record_fit(data, compute_validation_score, task):
        if len(recorder.fits) == recorder.interrupt_index:
            raise FitRecorder.Interrupt
        name, _, fit_context = task
        recorder.fits.append((name, fit_context.previous_result is not None))
        return run_fit(data, compute_validation_score, task)

    monkeypatch.setattr(fitters, "_run_fit_task", record_fit)
    return recorder
