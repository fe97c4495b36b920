"""What the user is told of a run that has diverged: where it began, and how to roll it back."""

from __future__ import annotations

import logging
import shlex
from dataclasses import asdict
from typing import Any

import torch.distributed as dist

from oellm.errors import DivergenceError, first_line
from oellm.parallel.collectives import on_first_rank
from oellm.run.layout import Layout
from oellm.training.parts import Parts
from oellm.training.watching.first_layer import first_layer
from oellm.training.watching.loss_watch import Diverged
from oellm.training.watching.non_finite import first_non_finite
from oellm.training.watching.rolling_back import plan_rollback

log = logging.getLogger(__name__)


def post_mortem(diverged: Diverged, parts: Parts, layout: Layout) -> DivergenceError:
    """The error that ends the run. All ranks call this together, and get the same."""
    parts.checkpoints.wait()  # The save in flight may be the one to roll back to.
    report = on_first_rank(lambda: _report(diverged, parts, layout))
    record = report["record"]
    lines = [str(diverged)]
    if not diverged.is_finite and not diverged.tensor:
        record["first_non_finite"], sentence = _trace(diverged.step, parts)
        lines.append(sentence)
    return DivergenceError("\n".join([*lines, *report["advice"]]), record)


def _trace(step: int, parts: Parts) -> tuple[str | None, str]:
    """The first tensor that is not finite, and the sentence about it."""
    try:
        batch = parts.loader.read(step)
        parts.model.set_step(step)
        tensor = first_non_finite(parts.model, parts.optimizers.parameters, batch, parts.pass_settings)
    except Exception as error:  # Lack of memory, say. The run must still fail as diverged, or it would be tried again.
        log.exception("Rank %d could not trace step %d.", dist.get_rank(), step)
        return None, f"Tracing it to its first tensor failed: {first_line(error)}"
    if not tensor:
        return None, (
            "A second, uncompiled pass over that batch was finite. "
            "So suspect the optimizer, a compiled kernel, a random draw or the hardware."
        )
    return tensor, f"The first tensor that is not finite is {tensor}."


def _report(diverged: Diverged, parts: Parts, layout: Layout) -> dict[str, Any]:
    """The `record` for status.json, and the lines of `advice`."""
    plan = parts.plan
    watch = parts.loss_watch
    sound_step = watch.sound_step
    onset = min(watch.onset, diverged.step)
    departure = first_layer(plan.run.read_latest_metrics(), onset)
    rollback = plan_rollback(plan, layout, sound_step, onset, diverged.step)

    advice = [str(departure)] if departure else []
    shown_step = onset if diverged.is_finite else diverged.step
    inspect = shlex.join(["oellm", "data", "inspect", str(plan.run.path), "--step", str(shown_step)])
    advice += [f"This shows the batch of step {shown_step}:", f"  {inspect}"]
    if rollback.checkpoint is None:
        advice.append("No checkpoint lies before it. This starts again, with a lower learning rate:")
    else:
        advice.append(f"This rolls back to step {rollback.checkpoint}, with a lower learning rate:")
    advice += [f"  {rollback.with_lower_learning_rate}", "Or past the batches:", f"  {rollback.past_the_batches}"]
    if diverged.is_finite:
        advice.append("To train on as it is, give the run's own command --training.stop_on_divergence=false.")

    record = {
        "onset": onset,
        "step": diverged.step,
        "best_loss": watch.best,
        "loss": watch.level,
        "first_layer": asdict(departure) if departure else None,
        "first_non_finite": diverged.tensor,
        "checkpoint": rollback.checkpoint,
        "commands": [rollback.with_lower_learning_rate, rollback.past_the_batches],
    }
    return {"record": record, "advice": advice}
