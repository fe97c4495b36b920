from __future__ import annotations

import os
from dataclasses import asdict, replace
from typing import Any

import click

from oellm import console
from oellm.cli.options import (
    COUNT,
    TAKES_OVERRIDES,
    cluster_option,
    dataset_option,
    job_arguments,
    json_option,
    print_json,
)
from oellm.cluster.allocation.fit import check_gpus
from oellm.cluster.allocation.placement import with_partition
from oellm.cluster.sites.profile import LOCAL, Partition, cluster_name, load_profile
from oellm.cluster.submitting.launched_job import read_job
from oellm.config.key import show
from oellm.errors import UserError
from oellm.evaluation.validation_set import ValidationSequences
from oellm.planning import choices, estimate
from oellm.planning.choices import for_device
from oellm.planning.epochs import check_epochs, sequences_read
from oellm.planning.origin.kept_settings import kept_from_checkpoint
from oellm.planning.plan import Plan, make_plan
from oellm.planning.titan_oellm import differences
from oellm.run.folder import RunFolder


@click.command("check", context_settings=TAKES_OVERRIDES)
@job_arguments
@cluster_option
@dataset_option
@click.option("--partition", "partition_name", help="Estimate for this partition's GPUs. Default: the first.")
@click.option("--nodes", type=COUNT, help="Check for this many nodes.")
@click.option("--nproc", "--gpus-per-node", type=COUNT, help="Ranks on each node. Default: the partition's GPUs.")
@json_option
def command(
    arguments: tuple[str, ...],
    cluster: str | None,
    dataset: str | None,
    partition_name: str | None,
    nodes: int | None,
    nproc: int | None,
    as_json: bool,
) -> None:
    """Resolve and check a job, index its data, and estimate what it needs. It does not train, and needs no torch.

    \b
    Example:
      oellm check job.toml --cluster leonardo --nodes 2
    """
    job, partition, has_infiniband = read_job(arguments, cluster, dataset), Partition(), False
    if cluster or partition_name or nodes:
        profile = with_partition(load_profile(cluster), partition_name, dry_run=True)
        partition, has_infiniband = profile.partition(partition_name), profile.infiniband
    if (cluster or partition_name) and not partition.gpu:
        console.warn("That profile or partition names no GPU, so GPU hours and the fit are not estimated.")
    if job["training.device"] == "cpu":
        partition = replace(partition, gpu=None, gpu_memory_gib=None, gpu_tflops=None)
    if partition.gpu or job["training.device"] != "auto":
        job = for_device(job, on_gpus=job["training.device"] != "cpu")
    nproc = nproc or partition.gpus_per_node
    run = RunFolder(job["job.dump_folder"])
    is_a_colleagues = os.path.exists(run.provenance) and not os.access(run.path, os.W_OK)
    plan = make_plan(job, (nproc or 1) * (nodes or 1) if nproc or nodes else None, will_train=not is_a_colleagues)
    job = plan.job
    warnings = plan.warnings + _check_epochs(plan, partition, is_for_cluster=bool(cluster or partition_name or nodes))
    if partition.gpu:
        warnings += check_gpus(plan, partition)
    for warning in warnings:
        console.warn(warning)
    machine = choices.Machine(nodes or 1, partition.gpu_memory_gib, has_infiniband)
    chosen = _as_it_will_run(plan, machine)
    facts = {**_facts(chosen), "estimate": _estimate(plan, chosen, partition), "differences": differences(job)}
    if as_json:
        print_json({**facts, "warnings": warnings, "config": job.tables()})
    else:
        lines = [*_describe_model(plan), *_describe_run(chosen, facts), *_describe_estimate(facts["estimate"])]
        if facts["differences"]:
            project = "Titan-OELLM" if job.is_titan_oellms else "TorchTitan"
            lines.append(f"differs   from {project}, as docs/titan-oellm.md explains:")
            lines += [f"          {difference}" for difference in facts["differences"]]
        verdict = "is finished" if plan.is_finished else "is ready to train"
        if is_a_colleagues:
            verdict = "is sound, but you may only read its run folder"
        click.echo("\n".join([*lines, f"{job.path} {verdict}."]))


def _check_epochs(plan: Plan, partition: Partition, is_for_cluster: bool) -> list[str]:
    """On a workstation the job may be meant for `train`, which obeys only a limit that is written."""
    check_epochs(plan)
    try:
        check_epochs(plan, is_for_cluster=True, on_gpus=bool(partition.gpu))
    except UserError as error:
        if is_for_cluster or cluster_name() != LOCAL:
            raise
        return [f"`submit` would refuse this job. {error}"]
    return []


def _facts(plan: Plan) -> dict[str, Any]:
    start = plan.start.cursor.step
    end = plan.timeline().cursor_after(max(plan.job["training.steps"], start))
    rows = sequences_read(plan)
    sources = {name: {**source.summary(), "rows": rows[name]} for name, source in plan.dataset.sources.items()}
    for source in sources.values():
        source["epochs"] = source["rows"] / source["rows_per_epoch"]
    return {
        "parameters": plan.parameters,
        "active_parameters": plan.model.active_parameter_count,
        "ranks": plan.ranks,
        "degrees": {"copies" if name == "replicas" else name: n for name, n in asdict(plan.degrees).items()},
        "tokens": plan.start.tokens + (end.step - start) * plan.tokens_per_step,
        "resumes_from_step": start if plan.origin.is_resume else 0,
        "parent": plan.start.parent,
        "kept": kept_from_checkpoint(plan.job),
        "sources": sources,
    }


def _as_it_will_run(plan: Plan, machine: choices.Machine) -> Plan:
    """With the choices that the ranks will make. Where the device is still open, for GPUs."""
    job = for_device(plan.job, on_gpus=plan.job["training.device"] != "cpu")
    return choices.choose(replace(plan, job=job), machine)


def _estimate(written: Plan, plan: Plan, partition: Partition) -> dict[str, Any]:
    on_gpus = plan.job["training.device"] != "cpu"
    was_open = {key: written.job[key] for key in choices.CHOSEN}
    memory = estimate.estimate_memory(plan)
    is_known = partition.gpu_memory_gib or not on_gpus
    gpu_hours = estimate.estimate_gpu_hours(plan, partition.gpu_tflops) if partition.gpu_tflops else None
    return {
        "device": plan.job["training.device"],
        "memory_gib": memory.on_gpu if on_gpus else memory.tensors,
        "choices": {key: plan.job[key] for key, value in was_open.items() if is_known and plan.job[key] != value},
        "tensors_gib": asdict(memory),
        "gpu": partition.gpu,
        "gpu_memory_gib": partition.gpu_memory_gib,
        "gpu_hours": gpu_hours,
        "hours": gpu_hours and gpu_hours / plan.ranks,
        "assumed_utilisation": estimate.utilisation(plan),
    }


def _describe_model(plan: Plan) -> list[str]:
    shape, size, width = plan.shape, f"{plan.parameters:,} parameters", f"FFN {plan.shape.hidden_dim}"
    if shape.moe_enabled:
        size += f", {plan.model.active_parameter_count:,} for each token"
        width = f"{shape.moe_top_k} of {shape.moe_num_experts} experts of {shape.moe_inter_dim}"
    plugin = f" with {plan.plugin.path.name}" if plan.plugin else ""
    return [
        f"model     {plan.model_title}{plugin}: {size}",
        f"          {shape.n_layers} layers, dim {shape.dim}, {shape.n_heads} heads ({shape.n_kv_heads} KV) of "
        f"{shape.head_dim}, {width}, vocabulary {shape.vocab_size:,}, {'' if shape.enable_weight_tying else 'un'}tied",
    ]


def _describe_run(plan: Plan, facts: dict[str, Any]) -> list[str]:
    job, readers = plan.job, plan.degrees.data
    rows, local = job["training.global_batch_size"], job["training.local_batch_size"]
    degrees = ", ".join(f"{name} {degree}" for name, degree in asdict(plan.degrees).items() if degree > 1)
    lines = [
        *([f"ranks     {plan.ranks}: {degrees}"] if degrees else []),
        f"batch     {rows} rows of {job['training.seq_len']} tokens = {readers} rank(s) x "
        f"{rows // (local * readers)} micro-batch(es) x {local} rows",
        f"length    {job['training.steps']:,} steps, {facts['tokens']:,} tokens",
    ]
    for name, source in facts["sources"].items():
        epochs = _rounded(source["epochs"], digits=3)
        line = f"{source['tokens']:,} tokens in {source['documents']:,} documents, {epochs} epochs"
        if source["skipped_documents"]:
            line += f"; {source['skipped_documents']:,} documents are shorter than data.min_doc_len"
        if "held_out" in source:
            line += f"; {source['held_out']:,} more are held out"
        if job["data.packing"] == "best_fit":
            line += f"; {source['padding']:.3%} padding"
        lines.append(f"data      {name}: {line}")
    step = plan.start.cursor.step
    for found in plan.validation_sets:
        rows = ValidationSequences(found, job["training.seq_len"], job["data.mask_eot_loss"]).count
        lines.append(f"validate  {found.name}: {rows:,} rows, every {job['validation.freq']:,} steps")
    if plan.tasks:
        interval = job["benchmarks.freq"] or job["validation.freq"]
        lines.append(f"score     {', '.join(task.name for task in plan.tasks)}, every {interval:,} steps")
    source = "" if plan.origin.is_fresh or plan.origin.is_resume else f" from {plan.origin.path}"
    start = f"resumes from step {step:,}" if plan.origin.is_resume else f"starts at step {step + 1:,}"
    lines.append(f"run       {plan.run.path}, {start}{source}")
    if facts["kept"]:
        lines.append(f"keeps     from {job.inherited.path}, since the job leaves them open:")
        lines += [f"          {key} = {show(value)}" for key, value in facts["kept"].items()]
    return lines


def _describe_estimate(facts: dict[str, Any]) -> list[str]:
    place = "for each GPU" if facts["device"] == "cuda" else "of tensors for each rank"
    room = f", of {facts['gpu_memory_gib']:g} ({facts['gpu']})" if facts["gpu_memory_gib"] else ""
    parts = ", ".join(f"{name} {size:.1f}" for name, size in facts["tensors_gib"].items() if size >= 0.05)
    lines = [f"memory    about {facts['memory_gib']:.1f} GiB {place}{room}{parts and ': '}{parts}"]
    lines += [f"          with {key} = {show(value)}" for key, value in facts["choices"].items()]
    if facts["gpu_hours"] is not None:
        lines.append(
            f"time      about {_rounded(facts['gpu_hours'])} GPU hours, {_rounded(facts['hours'])} on the clock, "
            f"if it reaches {facts['assumed_utilisation']:.0%} of the card's peak"
        )
    return lines


def _rounded(value: float, digits: int = 2) -> str:
    return f"{value:,.0f}" if value >= 10 ** (digits - 1) else f"{value:.{digits}g}"
