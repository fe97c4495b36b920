from __future__ import annotations

from typing import Any

import click

from oellm import console
from oellm.cli.options import COUNT, TAKES_OVERRIDES, job_arguments, json_option, print_json
from oellm.config.load import job_from_arguments
from oellm.training.plan import Plan, make_plan


@click.command("check", context_settings=TAKES_OVERRIDES)
@job_arguments
@click.option("--nproc", type=COUNT, help="Check for this many ranks on each node.")
@click.option("--nodes", type=COUNT, help="Check for this many nodes.")
@json_option
def command(arguments: tuple[str, ...], nproc: int | None, nodes: int | None, as_json: bool) -> None:
    """Resolve and check a job, and index its data, without training. It needs no torch.

    \b
    Example:
      oellm check job.toml --nodes 2 --nproc 4
    """
    job = job_from_arguments(arguments)
    plan = make_plan(job, (nproc or 1) * (nodes or 1) if nproc or nodes else None)
    for warning in job.warnings:
        console.warn(warning)
    facts = _facts(plan)
    if as_json:
        print_json({**facts, "warnings": job.warnings, "config": job.tables()})
    else:
        click.echo("\n".join(_describe(plan, facts)))


def _facts(plan: Plan) -> dict[str, Any]:
    job, timeline = plan.job, plan.timeline()
    start = timeline.start
    end = timeline.cursor_after(max(job["training.steps"], start.step))
    rows = end.phase.positions_at(end.rows)
    sources = {name: {**source.summary(), "rows": rows.get(name, 0)} for name, source in plan.dataset.sources.items()}
    for source in sources.values():
        source["epochs"] = source["rows"] / source["rows_per_epoch"]
    return {
        "parameters": plan.parameters,
        "ranks": plan.ranks,
        "tokens": end.rows * job["training.seq_len"],
        "resumes_from_step": start.step,
        "sources": sources,
    }


def _describe(plan: Plan, facts: dict[str, Any]) -> list[str]:
    job, shape = plan.job, plan.shape
    rows, local = job["training.global_batch_size"], job["training.local_batch_size"]
    tied = "tied" if shape.enable_weight_tying else "untied"
    lines = [
        f"model     {job['model.name']} {job['model.flavor']}: {plan.parameters:,} parameters",
        f"          {shape.n_layers} layers, dim {shape.dim}, {shape.n_heads} heads ({shape.n_kv_heads} KV) of "
        f"{shape.head_dim}, FFN {shape.hidden_dim}, vocabulary {shape.vocab_size:,}, {tied}",
        f"batch     {rows} rows of {job['training.seq_len']} tokens = {plan.ranks} rank(s) x "
        f"{rows // (local * plan.ranks)} micro-batch(es) x {local} rows",
        f"length    {job['training.steps']:,} steps, {facts['tokens']:,} tokens",
    ]
    for name, source in facts["sources"].items():
        line = f"{source['tokens']:,} tokens in {source['documents']:,} documents, {source['epochs']:.3g} epochs"
        if source["skipped_documents"]:
            line += f"; {source['skipped_documents']:,} documents are shorter than data.min_doc_len"
        if job["data.packing"] == "best_fit":
            line += f"; {source['padding']:.3%} padding"
        lines.append(f"data      {name}: {line}")
    start = f"resumes from step {facts['resumes_from_step']:,}" if plan.resumes else "starts at step 1"
    return [*lines, f"run       {plan.run.path}, {start}", f"{job.path} is ready to train."]
