"""Each way to save time does save what it claims, and trains as the plain way does."""

import json
from collections import Counter
from inspect import signature

import pytest

from oellm.config.load import load_job
from oellm.launch.torchrun import allocator_settings
from oellm.planning.choices import CHOSEN, Machine, choose, for_device
from oellm.planning.degrees import REPLICATE
from oellm.planning.estimate import MODE, OPTION, REDUCE_ONCE, RESHARD, estimate_memory
from oellm.planning.plan import make_plan
from tests.support.commands import oellm, oellm_json
from tests.support.jobs import losses
from tests.support.ranks import on_ranks, plan_for, work
from tests.training.cases import MOE, PLAIN, SHORT, allocations, assert_same_training, degrees


def count_collectives(plan):
    """How often one block's weights are gathered, and its gradients summed over shards and over replicas."""
    from torch.distributed.fsdp._fully_shard import _fsdp_param_group as group

    counts = Counter()

    def counting(function, kinds):
        def counted(parameters, *arguments, **options):
            if "layers.0" in parameters[0]._param_fqn and ".experts" not in parameters[0]._param_fqn:
                counts.update(kinds(signature(function).bind(parameters, *arguments, **options).arguments))
            return function(parameters, *arguments, **options)

        return counted

    def reductions(given):
        return ["shards", *["replicas"] * bool(given["all_reduce_group"] and given["all_reduce_grads"])]

    group.foreach_all_gather = counting(group.foreach_all_gather, lambda _: ["gathers"])
    group.foreach_reduce = counting(group.foreach_reduce, reductions)
    work(plan)
    return {kind: count / plan.job["training.steps"] for kind, count in counts.items()}


@pytest.mark.parametrize(
    ("model", "settings", "ranks", "each_step"),
    [
        ({}, PLAIN, 2, {"gathers": 8, "shards": 4}),
        ({}, {}, 2, {"gathers": 1, "shards": 1}),
        ({}, {RESHARD: "always"}, 2, {"gathers": 8, "shards": 1}),
        ({}, {**degrees(replicate=2), REDUCE_ONCE: False}, 4, {"gathers": 1, "shards": 2, "replicas": 1}),
        (MOE, degrees(expert=2), 2, {"gathers": 1, "shards": 1}),
        ({"model.enable_weight_tying": True}, degrees(tensor=2), 4, {"gathers": 1, "shards": 1}),
    ],
)
def test_micro_batches_share_their_collectives(tiny_job, one_process, model, settings, ranks, each_step):
    only_steps = {"training.local_batch_size": 1, "metrics.layer_freq": 0}  # Figures by layer take another pass.
    plan = plan_for(tiny_job({**SHORT, **model, **settings, **only_steps}), ranks=ranks)
    assert on_ranks(ranks, count_collectives, plan)[0] == each_step
    assert_same_training(plan.run.path, one_process({**SHORT, **model, **PLAIN}))


def steps_that_wait_for_the_device(plan):
    """The steps that read a tensor, and those that synchronize. On a GPU either would make the host wait."""
    import torch
    from torch.overrides import TorchFunctionMode

    from oellm.training.ballot import Ballot
    from oellm.training.loop import Loop

    reads = {"item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__float__", "__int__", "__index__", "bincount"}
    reading, synchronizing, on_host = set(), [], []
    run, count = Loop.run, Ballot.count

    def watched_count(ballot):
        on_host.append(getattr(ballot, "_counts", None))  # This very tensor has been copied to the host.
        return count(ballot)

    def watched_run(loop):
        class Watch(TorchFunctionMode):
            def __torch_function__(self, function, types, arguments=(), options=None):
                if getattr(function, "__name__", "") in reads and not any(arguments[0] is each for each in on_host):
                    reading.add(loop.step)
                return function(*arguments, **options or {})

        torch.cpu.Event.synchronize = lambda event: synchronizing.append((loop.step, "event"))
        torch.cpu.synchronize = torch.cuda.synchronize = lambda *_: synchronizing.append((loop.step, "device"))
        with Watch():
            run(loop)

    Loop.run, Ballot.count = watched_run, watched_count
    work(plan)
    return reading - {0}, synchronizing


@pytest.mark.parametrize(
    ("settings", "ranks"),
    [
        ({"training.skip_spikes": True, "model.attn_mask_type": "block_causal"}, 1),
        ({"optimizer.name": "Muon"}, 1),
        (degrees(replicate=2), 2),
    ],
)
def test_only_logging_steps_read_a_tensor_on_the_host(tiny_job, settings, ranks):
    plan = plan_for(tiny_job({**settings, "training.steps": 8, "metrics.log_freq": 4}), ranks=ranks)
    reading, synchronizing = on_ranks(ranks, steps_that_wait_for_the_device, plan)[0]
    assert reading == {1, 4, 8}
    # Several ranks wait once in a step: for the votes on stopping, which they cast before its work was queued.
    assert synchronizing == [(step, "event") for step in range(1, 9) if ranks > 1]


def kept_and_gradients(plan):
    import torch

    from oellm.loss.fused import FusedLoss
    from oellm.models.decoder import Decoder
    from oellm.parallel.compiling import CompilerSettings, apply_compile

    outcomes, tokens = [], torch.arange(256).view(8, 32)
    # Inductor's graphs, without its C++ compiler.
    settings = CompilerSettings(True, ["model"], "aot_eager_decomp_partition")
    for compiles in (False, True):
        model, kept = Decoder(plan.shape, 32), {}
        model.init_weights()
        model.output.loss_function = FusedLoss(256)
        if compiles:
            apply_compile(model, settings, torch.device("cpu"))

        def keep(tensor, kept=kept):
            if tensor.numel() >= 2 * tokens.numel() * plan.shape.n_heads and not isinstance(tensor, torch.nn.Parameter):
                kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            model(tokens, tokens.roll(1)).loss.backward()
        outcomes.append((sum(kept.values()), [weight.grad.numpy() for weight in model.parameters()]))
    return outcomes


def test_the_compiler_knows_the_settings_that_gpus_get():
    import torch

    from oellm.parallel import compiling

    assert torch.compile(torch.sin, options=compiling._INLINE_MORE)
    with pytest.raises(RuntimeError, match="Unexpected optimization option"):
        torch.compile(torch.sin, options={f"{name}_": value for name, value in compiling._INLINE_MORE.items()})


def test_a_compiled_block_keeps_only_the_results_of_its_matmuls(tiny_job):
    plan = plan_for(
        tiny_job({"compile.enable": True, "model.n_layers": 8, MODE: "none"}), "--training.local_batch_size=4"
    )
    ((eager, expected), (compiled, gradients)), *_ = on_ranks(1, kept_and_gradients, plan)
    estimated = 2 * estimate_memory(plan).activations * 2**30
    assert compiled < eager / 2 and compiled == pytest.approx(estimated, rel=0.15)
    for ours, theirs in zip(gradients, expected):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-4)


def chosen(tiny_job, settings, machine, ranks):
    sizes = dict.fromkeys(
        f"model.{key}" for key in ("dim", "n_layers", "n_heads", "n_kv_heads", "head_dim", "hidden_dim")
    )
    batch = {"training.seq_len": 4096, "training.local_batch_size": 2, "training.global_batch_size": 4 * ranks}
    job = load_job(tiny_job({**sizes, **batch, "model.vocab_size": 151936, **settings}))
    job = for_device(job, on_gpus=True)
    plan = choose(make_plan(job, ranks), machine)
    job = plan.job
    assert plan.degrees.replicas == job[REPLICATE] and plan.ranks == ranks
    return tuple(job[key] for key in CHOSEN)


@pytest.mark.parametrize(
    ("flavor", "settings", "machine", "expected"),
    [
        ("0.6B", {}, Machine(4, 80), ("none", 16, "never", True)),
        ("0.6B", {}, Machine(1, 80), ("none", 16, "never", True)),
        ("4B", {}, Machine(4, 80), ("none", 4, "never", True)),
        ("0.6B", {RESHARD: "never"}, Machine(4, 80), ("none", 4, "never", True)),
        ("0.6B", {}, Machine(4, None), ("selective", 1, "default", False)),
        ("32B", {}, Machine(4, 80), ("selective", 1, "default", False)),
        # There is room for one of the two, and the network decides.
        ("4B", {}, Machine(4, 46, has_infiniband=True), ("none", 1, "default", False)),
        ("4B", {}, Machine(4, 46, has_infiniband=False), ("selective", 4, "default", False)),
        ("0.6B", {MODE: "full", REPLICATE: 1, RESHARD: "always", REDUCE_ONCE: False}, Machine(4, 80), None),
        ("0.6B", {OPTION: "2", **degrees(shard=16)}, Machine(4, 80), ("selective", 1, "never", True)),
        ("30B-A3B", {"model.n_layers": 2, **degrees(expert=8)}, Machine(4, 80), ("none", 1, "never", True)),
    ],
)
def test_open_keys_get_the_fast_value_if_it_fits(tiny_job, flavor, settings, machine, expected):
    expected = expected or tuple(settings[key] for key in CHOSEN)
    assert chosen(tiny_job, {"model.flavor": f"Qwen3-{flavor}", **settings}, machine, ranks=16) == expected


def test_a_run_records_what_was_chosen(one_process):
    (allocation,) = allocations(one_process())
    assert [allocation["settings"][key] for key in CHOSEN] == ["none", 1, "never", True]


def test_the_users_allocator_settings_stand(monkeypatch):
    monkeypatch.delenv("PYTORCH_CUDA_ALLOC_CONF", raising=False)
    assert allocator_settings(on_gpus=True) == {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "backend:native")
    assert allocator_settings(on_gpus=True) == {}


COUNTS_CACHE_HITS = """
import json, os, torch
class Counting(torch.optim.SGD):
    def step(self):
        super().step()
        with open(os.environ["SEEN"], "w") as file:
            json.dump({"malloc": os.environ["MALLOC_MMAP_MAX_"], **torch._dynamo.utils.counters["inductor"]}, file)
def build_optimizer(groups, job):
    return Counting(groups)
"""


def test_compiled_code_survives_a_restart_on_another_node(tiny_job, tmp_path):
    (plugin := tmp_path / "counting.py").write_text(COUNTS_CACHE_HITS)
    settings = {"job.plugin": plugin, "optimizer.name": "plugin", "training.steps": 3}
    job = tiny_job({**settings, "compile.enable": True, "compile.components": ["loss"]})

    def train(node, steps):
        variables = {"OELLM_CACHE_DIR": tmp_path / "home", "TORCHINDUCTOR_CACHE_DIR": tmp_path / node}
        oellm("train", job, f"--training.steps={steps}", env={**variables, "SEEN": tmp_path / "seen"})
        seen = json.loads((tmp_path / "seen").read_text())
        return seen.get("fxgraph_cache_hit", 0), seen.get("fxgraph_cache_miss", 0), seen["malloc"]

    assert [train("first", 1), train("second", 3)] == [(0, 1, "0"), (1, 0, "0")]
    eager = tiny_job(settings, "eager")
    oellm("train", eager, env={"SEEN": tmp_path / "seen"})
    assert losses(tmp_path / "run") == pytest.approx(losses(tmp_path / "eager"), abs=1e-5)


def test_initial_weights_do_not_depend_on_how_many_chunks_are_drawn_at_once(monkeypatch):
    import torch

    from oellm.models import initial_weights as weights

    size, rule, whole = (1000, 512), weights.Normal(1.0, 3), torch.empty(1000, 512)
    weights.fill(whole, rule, 1, "w")
    monkeypatch.setattr(weights, "CHUNKS_AT_ONCE", 2)
    part = torch.empty(700, 12)
    weights.fill(part, rule, 1, "w", weights.Region(size, (slice(150, 850), slice(500, 512))))
    assert torch.equal(part, whole[150:850, 500:])
    assert torch.equal(whole[128:256], torch.from_numpy(weights._draw(rule, (128, 512), "1/w/128")))


def test_check_shows_what_the_job_will_choose(tiny_job):
    job = tiny_job({"training.global_batch_size": 32, RESHARD: "always"})
    estimate = oellm_json("check", job, "--cluster=juwels", "--nodes=2")["estimate"]
    assert estimate["choices"] == {MODE: "none", REPLICATE: 2, REDUCE_ONCE: True}
