"""TorchTitan's `Trainer` with our step. Its constructor builds the parts, and its loop drives them."""

from __future__ import annotations

import logging
import time
from collections import ChainMap
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from oellm.config.key import show
from oellm.dashboards.tags import log_model
from oellm.data.loading.loader import Batch, Loader
from oellm.errors import RunError
from oellm.evaluation.scorer import Scorer
from oellm.files import write_text
from oellm.loss.fused import FusedLoss
from oellm.loss.scores import SCORE_NAMES, stack_scores
from oellm.models.decoder import Decoder
from oellm.models.initial_weights import initial_rules
from oellm.optim.optimizers import Optimizers, OptimizerSettings
from oellm.optim.plugin_optimizers import PluginBuilder
from oellm.parallel.collectives import from_every_rank, on_first_rank
from oellm.parallel.sharding import mixtures, postpone_reduction
from oellm.parallel.shards import fill_shards
from oellm.parallel.titan import api as titan
from oellm.parallel.titan import spec
from oellm.parallel.titan.job_config import build_job_config
from oellm.parallel.titan.meshes import Meshes
from oellm.planning import choices
from oellm.planning.estimate import GIB
from oellm.planning.plan import Plan
from oellm.plugin_loading.model import build_model
from oellm.run.device import infiniband_ports
from oellm.run.evaluation_records import missing_evaluations
from oellm.run.heartbeat import beat
from oellm.run.layout import Layout
from oellm.training.checkpoints import Checkpoints, CheckpointSettings, RunFacts
from oellm.training.compile_cache import CompileCache, CompileSettings
from oellm.training.evaluations import Evaluations
from oellm.training.guard import Guard
from oellm.training.metrics import Metrics, StepFigures
from oellm.training.provenance import record_allocation
from oellm.training.restoring import restore, verified
from oellm.training.statistics import ParameterStatistics, StatisticsSettings
from oellm.training.stopping import REASONS, StopWatch
from oellm.weights.tokenizer_files import keep_model_files

log = logging.getLogger(__name__)


class Trainer(titan.Trainer):
    metrics_processor: Metrics
    optimizers: Optimizers
    parallel_dims: Meshes
    model_parts: list[Decoder]

    def __init__(self, plan: Plan, layout: Layout, stop_watch: StopWatch) -> None:
        self.plan, self._layout, self._stop_watch = plan, layout, stop_watch
        self.stop_reason: str | None = None
        spec.register(
            plan.job,
            plan.parameters,
            plan.flops_per_token,
            model=self._build_model,
            optimizers=self._build_optimizers,
            metrics=lambda: Metrics(self.plan),
        )
        super().__init__(build_job_config(plan.job))
        plan = self.plan
        job = plan.job
        self._checkpoints = Checkpoints(
            job.settings(CheckpointSettings, "checkpoint"),
            plan.run,
            RunFacts(job.values, plan.identity, plan.model.sizes, plan.learning_rates.last_step_before("cooldown")),
            self.model_parts,
            self.optimizers,
            timedelta(seconds=job["comm.train_timeout_seconds"]),
        )
        self._statistics = ParameterStatistics(
            job.settings(StatisticsSettings, "parameter_logging"), self.optimizers, plan.degrees.pipeline > 1
        )
        compile_settings = CompileSettings.of(job, plan.plugin.digest if plan.plugin else None)
        self._compile_cache = CompileCache(compile_settings, self.metrics_processor.device_memory_monitor.device_name)
        self._compile_cache.load()
        self._mixtures = [
            (int(number), moe)
            for part in self.model_parts
            for number, block in part.layers.items()
            for moe in mixtures(block)
        ]
        # The loop calls these two. It asks for the loader only after `load`.
        self.checkpointer = SimpleNamespace(load=lambda step: self._start(), save=self._after_step)

    def init_distributed(self) -> Meshes:
        stock = super().init_distributed()
        plan = choices.choose(verified(self.plan), self._least_machine())
        vars(self.plan.job).update(vars(plan.job))  # The parts that TorchTitan will build hold this very job.
        self.plan = plan = replace(plan, job=self.plan.job)
        return Meshes.like(replace(stock, dp_replicate=plan.degrees.replicas, dp_shard=plan.degrees.shards))

    def _least_machine(self) -> choices.Machine:
        """Every rank must make the same choices, also on unlike nodes."""
        memory = torch.cuda.get_device_properties(self.device).total_memory if self.device.type == "cuda" else 0
        dist.all_reduce(least := self._to_device(np.array([memory, len(infiniband_ports())])), dist.ReduceOp.MIN)
        memory, ports = least.tolist()
        return choices.Machine(self._layout.nodes, memory / GIB, ports > 0)

    def _build_model(self) -> Decoder:
        plan = self.plan
        model = build_model(plan.job, plan.shape, plan.plugin)
        model.output.loss_function = FusedLoss(plan.job["training.loss_chunk_tokens"], plan.job["training.z_loss"])
        rules = initial_rules(model, plan.shape)

        def init_weights(**_: Any) -> None:
            model.prepare_for_weights()
            if plan.origin.is_fresh:
                fill_shards(model, rules, plan.job["debug.seed"])

        model.init_weights = init_weights  # type: ignore[assignment, method-assign]
        return model

    def _build_optimizers(self, parts: list[Decoder]) -> Optimizers:
        job, plugin = self.plan.job, self.plan.plugin
        return Optimizers(
            parts,
            self.plan.model,
            job.settings(OptimizerSettings, "optimizer"),
            getattr(torch, job["training.mixed_precision_param"]),
            PluginBuilder(plugin, job) if plugin else None,
        )

    def _start(self) -> None:
        plan = self.plan
        restore(plan, self.model_parts, self.optimizers)
        self._progress = start = plan.start
        self.step, self.ntokens_seen = start.cursor.step, start.tokens
        self._guard = Guard(plan.job, self.device, start)
        self._timeline = plan.timeline(start.cursor)
        self.dataloader = Loader(plan.dataset, self._timeline, self.parallel_dims.index_in("batch"), plan.degrees.data)
        self._evaluations = Evaluations(plan, self.model_parts, self._scorer(), self.metrics_processor)
        missed = on_first_rank(self._missed_rounds)
        if self.should_continue_training() or missed:
            self.metrics_processor.start(self.step)
        if self.should_continue_training() and dist.get_rank() == 0:
            self._describe_run()
        if not plan.origin.own_checkpoint:
            stages = from_every_rank({name: weight.numel() for name, weight in self.optimizers.parameters.items()})
            if dashboards := self.metrics_processor.dashboards:
                log_model(dashboards, self.step, plan.model.sizes, sum(dict(ChainMap(*stages)).values()))
        for kind in missed:
            self._evaluations.run(kind, self.step)

    def _missed_rounds(self) -> list[str]:
        plan = self.plan
        if not plan.origin.own_checkpoint:
            return []
        return missing_evaluations(
            self._evaluations.due(self.step), plan.job.values, plan.run, plan.origin.own_checkpoint
        )

    def _describe_run(self) -> None:
        plan, device_name = self.plan, self.metrics_processor.device_memory_monitor.device_name
        write_text(plan.run.config, plan.job.to_toml())
        keep_model_files(plan.run, plan.tokenizer)
        if plan.plugin:
            plan.run.keep_plugin(plan.plugin)
        hardware = {"device": device_name, "threads": torch.get_num_threads()}
        hardware["cpu_instructions"] = torch.backends.cpu.get_cpu_capability()
        for key, (old, new) in record_allocation(plan, self._layout, self._progress, hardware).items():
            log.info("%s changes from %s to %s.", key, show(old), show(new))
        log.info("Runs with %s.", ", ".join(f"{key} = {show(plan.job[key])}" for key in choices.CHOSEN))
        self._report("running")

    def should_continue_training(self) -> bool:
        return self.stop_reason is None and self.step < self.plan.job["training.steps"]

    def batch_generator(self, data_iterable: Loader) -> Iterator[Batch]:
        return iter(data_iterable)

    def post_dataloading_process(
        self, input_dict: dict[str, np.ndarray], labels: np.ndarray
    ) -> tuple[Tensor, Tensor, dict[str, Tensor], dict[str, Tensor]]:
        """The last item is what every pipeline stage gets. Each of its tensors has the rows as its first axis."""
        shape, targets = self.plan.shape, self._to_device(labels).long()
        figures = 2 if self.model_parts[0].training else len(SCORE_NAMES)
        extra = {"labels": targets, "losses_out": targets.new_zeros(*labels.shape, figures, dtype=torch.float32)}
        if shape.attn_mask_type == "block_causal" and "positions" in input_dict:
            extra["positions"] = self._to_device(input_dict["positions"]).long()
        if shape.moe_enabled:
            extra["routing_out"] = extra["losses_out"].new_zeros(len(labels), shape.n_layers, shape.moe_num_experts + 1)
        return self._to_device(input_dict["input"]).long(), targets, {}, extra

    def forward_backward_step(self, input_dict: dict[str, np.ndarray], labels: np.ndarray) -> Tensor:
        """Adds the gradient of one micro-batch's summed loss. Returns this rank's share of the figures to sum."""
        inputs, targets, _, extra = self.post_dataloading_process(input_dict, labels)
        self._pass(inputs, extra)
        # Every rank of a tensor-parallel group has the same losses, and the routing of its own tokens.
        figures = torch.cat([(targets >= 0).sum()[None], extra["losses_out"].sum(dim=(0, 1), dtype=torch.float64)])
        figures *= self._reports_losses
        if "routing_out" in extra:
            figures = torch.cat([figures, extra["routing_out"].sum(dim=0, dtype=torch.float64).flatten()])
        return figures

    @property
    def _has_head(self) -> bool:
        return any(part.output is not None for part in self.model_parts)

    @property
    def _reports_losses(self) -> bool:
        return self._has_head and self.parallel_dims.index_in("tp") == 0

    def _pass(self, inputs: Tensor, extra: dict[str, Tensor]) -> None:
        """Forward, and in training backward too. Validation and benchmarks have no other way through the model."""
        learns = self.model_parts[0].training
        if self.plan.degrees.pipeline > 1:
            first = (inputs,) if self.pp_has_first_stage else ()
            run = self.pp_schedule.step if learns else self.pp_schedule.eval
            run(*first, **extra, target=extra["labels"] if self._has_head else None, return_outputs=False)
            return
        output = self.model_parts[0](inputs, extra["labels"], extra.get("positions"))
        if not learns:
            extra["losses_out"].copy_(stack_scores(output.by_token))
            return
        output.loss.backward()
        extra["losses_out"].copy_(torch.stack(list(output.by_token.values()), dim=-1))
        for number, reported in output.reported.items():
            if "expert_load" in reported:
                sums = [reported["expert_load"][:-1], reported["balance_loss"][:-1].detach()]
                extra["routing_out"][0, int(number)] = torch.cat(sums)

    def _scorer(self) -> Scorer:
        def forward(inputs: np.ndarray, labels: np.ndarray, positions: np.ndarray | None) -> np.ndarray:
            beat()
            given = {"input": inputs} if positions is None else {"input": inputs, "positions": positions}
            tokens, _, _, extra = self.post_dataloading_process(given, labels)
            self._pass(tokens, extra)
            return extra["losses_out"].cpu().numpy()

        def total(own: np.ndarray) -> np.ndarray:
            dist.all_reduce(sums := self._to_device(own if self._reports_losses else np.zeros_like(own)))
            return sums.cpu().numpy()

        job, degrees = self.plan.job, self.plan.degrees
        size = (job["training.local_batch_size"], job["training.seq_len"]) if degrees.pipeline > 1 else None
        return Scorer(forward, self.parallel_dims.index_in("batch"), degrees.data, total, degrees.tensor, size)

    def train_step(self, data_iterator: Iterator[Batch]) -> None:
        job, began = self.plan.job, time.perf_counter()
        self.metrics_processor.last_batch = batch = next(data_iterator)
        self.metrics_processor.data_seconds += time.perf_counter() - began

        reason, is_overdue = self._stop_watch.reason(), dist.get_rank() == 0 and self._checkpoints.is_overdue()
        ballot = self._to_device(np.array([is_overdue, *(reason == known for known in REASONS)], np.int64))
        dist.all_reduce(ballot)
        votes = ballot.to("cpu", non_blocking=True)
        votes_arrived = torch.get_device_module(self.device).Event()
        votes_arrived.record()

        if self.plan.plugin:
            self._seed_step()
        self.optimizers.zero_grad()
        rows, shares = job["training.local_batch_size"], []
        for first in range(0, len(batch.inputs), rows):
            part = batch.sequences(first, rows)
            if first == 0 or first + rows == len(batch.inputs):
                postpone_reduction(self.model_parts[0], job, first + rows < len(batch.inputs))
            shares.append(self.forward_backward_step({"input": part.inputs, "positions": part.positions}, part.labels))
        self._update(torch.stack(shares).sum(dim=0))

        # This waits for the start of the step only. A GPU has all the rest of it queued, and stays busy.
        votes_arrived.synchronize()
        self._is_overdue, *stops = votes.numpy() > 0
        self.stop_reason = next((known for known, is_asked in zip(REASONS, stops) if is_asked), None)

    def _seed_step(self) -> None:
        """Whatever a plug-in draws is a function of the step, so a resumed run draws the same."""
        seed = int(
            np.random.SeedSequence([self.plan.job["debug.seed"], self.step, dist.get_rank()]).generate_state(1)[0]
        )
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _update(self, own: Tensor) -> None:
        """One collective sums all figures. The mean over the global batch's targets is taken here, and only here."""
        plan = self.plan
        squared_norm = own.new_zeros(1) + self.optimizers.squared_norm_share(plan.ranks // plan.degrees.pipeline)
        dist.all_reduce(sums := torch.cat([squared_norm, own]))
        targets = sums[1].clamp(min=1)
        grad_norm, loss, z_loss = sums[0].sqrt() / targets, sums[2] / targets, sums[3] / targets
        routing = sums[4:].view(plan.shape.n_layers, -1) if plan.shape.moe_enabled else None

        applies, rate = self._guard.judge(loss, grad_norm), plan.learning_rates.at_step(self.step)
        clipping = (plan.job["training.max_norm"] / (grad_norm + 1e-6)).clamp(max=1)
        self.optimizers.step(rate, clipping / targets, applies)
        for number, moe in self._mixtures if routing is not None else ():
            moe.after_update({"expert_load": routing[number, :-1]}, applies)  # type: ignore[index]

        self.ntokens_seen += plan.tokens_per_step
        values = torch.stack([loss, grad_norm, sums[1], z_loss, applies.double()])
        self.metrics_processor.add(StepFigures(self.step, rate, self.ntokens_seen, values, own[:2], routing))

    def _after_step(self, step: int, last_step: bool) -> None:
        job, ends = self.plan.job, not self.should_continue_training()
        is_due = ends or self._checkpoints.is_due(step)
        saves = job["checkpoint.enable"] and (is_due or self._is_overdue)
        self._checkpoints.wait(block=False)
        # A run that is told to stop has no time to evaluate. It does so when it goes on.
        evaluations = self._evaluations.due(step) if step == job["training.steps"] or not self.stop_reason else []
        if saves or ends or evaluations or self._statistics.is_due(step) or self.metrics_processor.should_log(step):
            try:
                self.metrics_processor.flush(self._guard)
            except RunError:
                self._checkpoints.wait()  # Every rank is here, and the save in flight is of a sound step.
                raise
            self._report("running")
        if self._statistics.is_due(step):
            self.metrics_processor.add_aside(step, self._statistics.gather())
        if saves:
            cursor = self._timeline.cursor_after(step)
            progress = replace(self._progress, cursor=cursor, tokens=self.ntokens_seen, guard=self._guard.state())
            self._checkpoints.save(progress, is_timed=not is_due)
        for kind in evaluations:
            self._evaluations.run(kind, step)
        if step == self._timeline.start.step + 1 and job["checkpoint.enable"] and job["optimizer.name"] == "plugin":
            self.optimizers.saved_state()  # State that cannot be saved shows now, and not after hours.
        if step == self._timeline.start.step + 1 and dist.get_rank() == dist.get_world_size() - 1:
            self._compile_cache.save()
        if step == self._timeline.start.step + 1 > 1:  # TorchTitan does this after step 1 alone.
            titan.set_pg_timeouts(timedelta(seconds=job["comm.train_timeout_seconds"]), self.parallel_dims)

    def finish(self) -> None:
        self._checkpoints.wait()
        dist.barrier()
        if self.step >= self.plan.job["training.steps"]:
            self._report("finished")
            log.info("Finished at step %d. The run is in %s.", self.step, self.plan.run.path)
        else:
            self._report("stopped", reason=self.stop_reason)
            log.info("Stopped at step %d (%s). The same command goes on.", self.step, self.stop_reason)

    def close(self) -> None:
        self.metrics_processor.close()

    def _report(self, state: str, **details: Any) -> None:
        if dist.get_rank() == 0:
            steps, allocation = self.plan.job["training.steps"], self._layout.allocation
            self.plan.run.write_status(state, self.step, steps=steps, allocation=allocation, **details)

    def _to_device(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(np.ascontiguousarray(array))
        # A copy from pageable memory would make the host wait for the GPU.
        return tensor.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else tensor
