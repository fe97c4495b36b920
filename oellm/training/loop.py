"""The training loop of one rank: steps, and between them logging, checkpoints and evaluation."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from oellm.data.loading.loader import Batch
from oellm.errors import RunError
from oellm.parallel.collectives import from_every_rank, on_first_rank
from oellm.parallel.titan import api as titan
from oellm.planning.plan import Plan
from oellm.run.heartbeat import end_start_up
from oellm.run.layout import Layout
from oellm.training.ballot import Ballot, Vote
from oellm.training.parts import Parts, build_parts
from oellm.training.profiling import ProfilingSettings, profiling
from oellm.training.provenance import describe_run
from oellm.training.stopping import StopWatch
from oellm.training.watching.loss_watch import Diverged
from oellm.training.watching.post_mortem import post_mortem

log = logging.getLogger(__name__)


def train(plan: Plan, layout: Layout, stop_watch: StopWatch) -> None:
    """Train until the run is finished or is asked to stop. All ranks call this together."""
    parts = build_parts(plan, layout)
    job = parts.plan.job
    settings = LoopSettings(
        steps=job["training.steps"],
        saves=job["checkpoint.enable"],
        has_plugin_optimizer=job["optimizer.name"] == "plugin",
        timeout=timedelta(seconds=job["comm.train_timeout_seconds"]),
        profiling=job.settings(ProfilingSettings, "profiling"),
    )
    with contextlib.closing(parts.metrics):
        try:
            Loop(settings, parts, layout, stop_watch).run()
        except Diverged as diverged:
            raise post_mortem(diverged, parts, layout) from None
    dist.destroy_process_group()


@dataclass(frozen=True)
class LoopSettings:
    steps: int
    saves: bool
    has_plugin_optimizer: bool
    timeout: timedelta  # Of collectives, after the first step.
    profiling: ProfilingSettings


class Loop:
    def __init__(self, settings: LoopSettings, parts: Parts, layout: Layout, stop_watch: StopWatch) -> None:
        self._settings = settings
        self._parts = parts
        self._plan = parts.plan
        self._layout = layout
        self._stop_watch = stop_watch
        self._vote = Vote()
        self._start_step = parts.plan.start.cursor.step
        self.step = self._start_step  # The step that is running or was run last. A run's first step is 1.

    def run(self) -> None:
        parts = self._parts
        self._begin()
        batches = iter(parts.loader)
        with profiling(self._settings.profiling, self._plan.run.path, self.step) as advance_profiler:
            while not self._is_ending():
                self.step += 1
                parts.garbage_collection.run(self.step)
                self._train_step(batches)
                self._log_save_and_evaluate()
                if self.step == self._start_step + 1:
                    self._after_first_step()
                advance_profiler()
        self._finish()

    def _train_step(self, batches: Iterator[Batch]) -> None:
        parts = self._parts
        with parts.metrics.waiting_for_data():
            batch = next(batches)
        ballot = self._cast_ballot()  # On stopping and saving. Its collective travels while the step computes.
        learning_rate = self._plan.learning_rates.at_step(self.step)
        before_update = functools.partial(parts.figures.before_update, self.step, batch)
        result = parts.step.run(self.step, batch, learning_rate, before_update)
        parts.metrics.add(result, batch, self._tokens(), parts.figures.after_update(result))
        self._vote = ballot.count()

    def _log_save_and_evaluate(self) -> None:
        parts = self._parts
        step = self.step
        is_regular_save = self._is_ending() or parts.checkpoints.is_due(step)
        saves = self._settings.saves and (is_regular_save or self._vote.is_save_overdue)
        evaluations = parts.evaluations.due(step)
        if self._vote.stop_reason and step < self._settings.steps:
            evaluations = []  # There is no time. The run catches up when it resumes.

        parts.checkpoints.wait(block=False)
        # The guard reviews the steps as they are logged, so no checkpoint follows a step that fails the run.
        if saves or evaluations or self._is_ending() or parts.statistics.is_due(step) or parts.metrics.is_due(step):
            self._log()
        if parts.statistics.is_due(step):
            parts.metrics.log_aside(step, parts.statistics.gather())
        if saves:
            cursor = parts.timeline.cursor_after(step)
            guard = {**parts.guard.state(), "loss_watch": parts.loss_watch.state()}
            progress = replace(self._plan.start, cursor=cursor, tokens=self._tokens(), guard=guard)
            parts.checkpoints.save(progress, is_timed=not is_regular_save)
        for kind in evaluations:
            self._evaluate(kind)

    def _evaluate(self, kind: str) -> None:
        with self._parts.optimizers.averaged():  # This matters to schedule-free optimizers alone.
            self._parts.evaluations.run(kind, self.step)

    def _is_ending(self) -> bool:
        return self._vote.stop_reason is not None or self.step >= self._settings.steps

    def _tokens(self) -> int:
        """The tokens of the whole run so far, padding included."""
        return self._plan.start.tokens + (self.step - self._start_step) * self._plan.tokens_per_step

    def _cast_ballot(self) -> Ballot:
        is_save_overdue = dist.get_rank() == 0 and self._parts.checkpoints.is_overdue()
        return Ballot(Vote(self._stop_watch.reason(), is_save_overdue), self._parts.model.device)

    def _log(self) -> None:
        try:
            self._parts.metrics.flush(self._parts.guard, self._parts.loss_watch)
        except RunError:
            self._parts.checkpoints.wait()  # Every rank is here, and the save in flight is of a sound step.
            raise
        self._parts.checkpoints.note_sound(self._parts.loss_watch.sound_step)
        self._write_status("running")

    def _begin(self) -> None:
        """Record the allocation, and evaluate the weights that it starts from where that is still to do."""
        parts = self._parts
        missed = on_first_rank(lambda: parts.evaluations.missed(self.step))
        if missed or not self._is_ending():
            parts.metrics.start(self.step, self._plan.origin.is_resume)
        if not self._is_ending() and dist.get_rank() == 0:
            describe_run(self._plan, self._layout, parts.metrics.device_name)
            self._write_status("running")
        if not self._plan.origin.own_checkpoint:
            parts.metrics.log_model(self.step, self._plan.model.sizes, self._count_trainable())
        for kind in missed:
            self._evaluate(kind)

    def _count_trainable(self) -> int:
        own = {name: weight.numel() for name, weight in self._parts.optimizers.parameters.items()}
        counts: dict[str, int] = {}
        for of_one_rank in from_every_rank(own):  # Each pipeline stage has parameters of its own.
            counts.update(of_one_rank)
        return sum(counts.values())

    def _after_first_step(self) -> None:
        """By now all is loaded and compiled."""
        if self._settings.saves and self._settings.has_plugin_optimizer:
            self._parts.optimizers.saved_state()  # State that cannot be saved shows now, and not after hours.
        self._parts.compile_cache.save()
        titan.set_pg_timeouts(self._settings.timeout, self._parts.meshes)
        end_start_up()

    def _finish(self) -> None:
        self._parts.checkpoints.wait()
        is_last_loss_sound = self._parts.loss_watch.onset > self._settings.steps
        if is_last_loss_sound:  # No later loss will speak for the last weights.
            self._parts.checkpoints.note_sound(self.step)
        dist.barrier()
        if self.step >= self._settings.steps:
            self._write_status("finished")
            log.info("Finished at step %d. The run is in %s.", self.step, self._plan.run.path)
        else:
            self._write_status("stopped", reason=self._vote.stop_reason)
            log.info("Stopped at step %d (%s). The same command goes on.", self.step, self._vote.stop_reason)

    def _write_status(self, state: str, **details: Any) -> None:
        if dist.get_rank() == 0:
            steps = self._settings.steps
            self._plan.run.write_status(state, self.step, steps=steps, allocation=self._layout.allocation, **details)
