"""What stands in for the parts of torch and TorchTitan that need CUDA's driver, Triton or other ranks."""

import contextlib
import sys

import torch
import torch.distributed as dist
from torch._dynamo import device_interface
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.decomposition import select_decomp_table
from torch._subclasses.fake_tensor import FakeTensor
from torch.distributed.pipelining import stage as pipeline_stage
from torch.testing._internal.distributed.fake_pg import FakeStore

from oellm.models.experts import Experts
from oellm.optim import optimizers
from oellm.parallel import pipeline, recurrent_kernels
from oellm.parallel.titan import api as titan


def for_driver(gpu, card):
    class Event:
        def __init__(self, *arguments, **options): ...
        def record(self, stream=None): ...
        def wait(self, stream=None): ...

        def synchronize(self):
            gpu.wait()

    class Stream:
        def __init__(self, *arguments, **options): ...
        def wait_event(self, event): ...
        def wait_stream(self, stream): ...

        def record_event(self, event=None):
            return Event()

        def synchronize(self):
            gpu.wait()

    major, minor = card.capability
    properties = object.__new__(torch.cuda._CudaDeviceProperties)  # The compiler takes this class for a constant.
    vars(properties).update(name=card.name, total_memory=card.memory_gib << 30, major=major, minor=minor)
    answers = dict.fromkeys(["_lazy_init", "set_device", "empty_cache", "reset_peak_memory_stats", "set_rng_state"])
    answers |= {
        "is_initialized": True,
        "device_count": 4,
        "current_device": gpu.device.index,
        "current_stream": Stream(),
        "stream": contextlib.nullcontext(),
        "_get_device_properties": properties,
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        "memory_stats": {},
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    vars(torch.cuda).update(Event=Event, Stream=Stream, synchronize=lambda device=None: gpu.wait())
    torch._utils._get_current_device_index = torch.cuda.current_device
    torch._C._cuda_getDevice = lambda: gpu.device.index
    torch.cuda.default_generators = tuple(torch.Generator() for _ in range(4))
    torch.accelerator.current_stream = lambda device=None: Stream()
    device_interface.CudaInterface.current_device = staticmethod(torch.cuda.current_device)

    torch.autograd.set_multithreading_enabled(False)  # A GPU's own thread would not see the fake GPU.
    torch._C._set_only_lift_cpu_tensors(True)  # `torch.tensor(..., device=...)` then copies by an operator.
    torch.Tensor.pin_memory = lambda tensor: tensor
    FakeTensor.tolist = lambda tensor: tensor.cpu().tolist()
    resize = torch.UntypedStorage.resize_

    def resize_and_count(storage, size):  # FSDP frees gathered weights like this, which is no operator.
        resize(storage, size)
        if gpu.memory.holds(storage):
            gpu.memory.count(storage)

    torch.UntypedStorage.resize_ = resize_and_count


def for_kernels(gpu):
    """The compiler traces and partitions as on a GPU, and then runs its graphs operator by operator."""
    compile_with_backend = torch.compile

    def as_if_fused(graph, example_inputs):
        run_graph = boxed_nop(graph, example_inputs)

        def run(inputs):
            gpu.is_in_graph = True
            outputs = run_graph(inputs)
            gpu.is_in_graph = False
            gpu.store(outputs)
            return outputs

        run._boxed_call = True  # It takes a list, and frees each input after its last use.
        return run

    without_triton = aot_autograd(
        fw_compiler=as_if_fused,
        partition_fn=min_cut_rematerialization_partition,
        decompositions=select_decomp_table(),
        keep_inference_input_mutations=True,
    )

    def compile_without_triton(function, backend=None, options=None, **settings):
        return compile_with_backend(function, backend=without_triton, **settings)

    torch.compile = compile_without_triton
    recurrent_kernels.kernel_problem = lambda *_: None  # Their check needs values.
    probe = optimizers.probe  # So does the trial of a published optimizer, which the host can run.
    optimizers.probe = lambda published, axes, device, saves: probe(published, axes, torch.device("cpu"), saves)
    torch.nn.functional.scaled_dot_product_attention = _fused_attention


def _fused_attention(q, k, v, mask=None, is_causal=False, enable_gqa=False):
    """A CPU build would take the plain kernel, which stores every score."""
    return torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, mask, True, is_causal=is_causal)[0]


def for_other_ranks(place):
    init_process_group = dist.init_process_group
    new_group = dist.new_group

    def join(**options):
        init_process_group("fake", store=FakeStore(), rank=place.rank, world_size=place.ranks)

    def new_fake_group(*arguments, backend=None, **options):
        return new_group(*arguments, **{"group_desc": backend, **options})

    for name, module in list(sys.modules.items()):
        if name.startswith("oellm.") and hasattr(module, "on_first_rank"):
            module.on_first_rank = lambda action: action()
    dist.init_process_group = join
    dist.new_group = new_fake_group
    dist.distributed_c10d._set_pg_timeout = lambda timeout, group: None
    torch.distributed.tensor._random.manual_seed = lambda seed, mesh: None


def for_other_stages(stream_size, dtype):
    """A pipeline's stages tell each other what they send. That is the residual stream, and back its gradient."""

    def receive(stage, sender):
        stream = torch.empty(stream_size, dtype=dtype, device="meta", requires_grad=sender < stage.stage_index)
        described = pipeline_stage.extract_tensor_metas((stream,))
        if sender < stage.stage_index:
            return pipeline_stage._StageForwardMeta(described)
        return pipeline_stage._StageBackwardMeta(described)

    pipeline_stage.PipelineStage._recv_meta = receive
    pipeline_stage.PipelineStage._send_meta = lambda stage, description, receiver: None
    one_sequence = [(1, *stream_size[1:]), str(dtype).removeprefix("torch.")]  # What the figures by layer send.
    pipeline.from_every_rank = lambda own, group: [one_sequence] * group.size()


def for_routing(gpu):
    """Each rank and each expert gets an equal share of the tokens."""
    dispatch = titan.ExpertParallel._token_dispatch
    one_by_one = Experts._one_by_one

    @contextlib.contextmanager
    def reading_counts_as(count):
        gpu.made_up_integer = count
        yield
        gpu.made_up_integer = 0

    def dispatch_evenly(style, experts, inputs, mesh):
        with reading_counts_as(len(inputs[0]) // mesh.size()):
            return dispatch(style, experts, inputs, mesh)

    def loop_evenly(experts, x, counts):
        with reading_counts_as(len(x) // len(counts)):
            return one_by_one(experts, x, counts)

    def fill_indices(counts, starts, offsets, experts, ranks, length):
        return counts.new_empty(length, dtype=torch.int32)

    titan.ExpertParallel._token_dispatch = dispatch_evenly
    Experts._one_by_one = loop_evenly
    sys.modules["torchtitan.models.moe.kernels"].fill_indices_wrapper = fill_indices
