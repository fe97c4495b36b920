"""How often a run reads each source. Dozens of epochs on a cluster come from a wrong path more often than not."""

from __future__ import annotations

from oellm.planning.plan import Plan

KEY = "training.max_epochs"
MOST_EPOCHS_UNLESS_SAID = 20
# A first try or a smoke test costs next to nothing, whatever it reads.
TINY_TOKENS = 20_000_000
TINY_PARAMETERS_ON_CPUS = 1_000_000


def rows_read(plan: Plan) -> dict[str, int]:
    """Of each source, by the end of the run."""
    rows = plan.dataset.sequences_given(
        plan.timeline().cursor_after(max(plan.job["training.steps"], plan.start.cursor.step))
    )
    return {name: rows.get(name, 0) for name in plan.dataset.sources}


def check_epochs(plan: Plan, is_for_cluster: bool = False, on_gpus: bool = False) -> None:
    job, most = plan.job, plan.job[KEY]
    is_small_model = not on_gpus and plan.parameters <= TINY_PARAMETERS_ON_CPUS
    is_tiny = is_small_model or job["training.steps"] * plan.tokens_per_step <= TINY_TOKENS
    if most is None and (not is_for_cluster or is_tiny or plan.origin.is_resume):
        return
    for name, rows in rows_read(plan).items():
        facts = plan.dataset.sources[name].summary()
        epochs = rows / facts["rows_per_epoch"]
        if epochs > (most or MOST_EPOCHS_UNLESS_SAID):
            folder = plan.dataset.sources[name].corpus.files[0].prefix.parent
            limit = f"is {most:g}" if most else f"is not set, which allows {MOST_EPOCHS_UNLESS_SAID}"
            raise job.error(
                KEY,
                f'{limit}, and the run would make {epochs:,.1f} epochs of "{name}": {folder} has only '
                f"{facts['tokens']:,} tokens. Correct the path or the run's length, or raise the key if that is meant.",
            )
