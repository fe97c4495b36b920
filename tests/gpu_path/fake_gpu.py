"""A GPU whose tensors have sizes and no values. The host's tensors stay real."""

import sys
import weakref
from collections import Counter

import torch
import torch.distributed as dist
import torch.distributed._tools.fake_collectives
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

aten = torch.ops.aten
BLOCK_BYTES = 512  # CUDA's allocator hands out multiples of this.
_MATMULS = (aten.mm, aten.addmm, aten.bmm, aten._grouped_mm)


class WrongDeviceError(Exception):
    pass


def caller():
    """The innermost function on the stack that is ours, TorchTitan's or a planted mistake, as `module.function`."""
    frame = sys._getframe()
    while frame:
        module = frame.f_globals.get("__name__", "")
        if module.startswith(("oellm.", "torchtitan.", "tests.gpu_path.mistakes")):
            return f"{module}.{frame.f_code.co_qualname}"
        frame = frame.f_back
    return "torch"


class Memory:
    """The bytes of the live tensors."""

    def __init__(self):
        self._sizes = {}
        self.live = 0
        self.peak = 0
        self.peak_at = ""

    def holds(self, storage):
        return id(storage) in self._sizes

    def count(self, storage):
        key = id(storage)
        if key not in self._sizes:
            weakref.finalize(storage, self._free, key)
        size = storage.nbytes() + -storage.nbytes() % BLOCK_BYTES
        self.live += size - self._sizes.get(key, 0)
        self._sizes[key] = size
        if self.live > self.peak:
            self.peak = self.live
            self.peak_at = caller()

    def _free(self, key):
        self.live -= self._sizes.pop(key)


class FakeGpu(TorchDispatchMode):
    """Runs each operator that involves the GPU on fake tensors, and notes what it would cost.

    The host reads back what it has sent, as if all ranks had sent the same. Any other value is made up.
    """

    supports_higher_order_operators = True  # FlexAttention is one.

    def __init__(self, device, capability):
        super().__init__()
        self.device = device
        self.memory = Memory()
        self.made_up_integer = 0
        self.is_in_graph = False  # In a compiled graph, what passes between fused operators takes no memory.
        self._has_grouped_kernel = capability[0] in (9, 10)
        self._fake = FakeTensorMode(allow_non_fake_inputs=True)
        self._sent = WeakIdKeyDictionary()
        self.start_counting()

    @classmethod
    def ignore_compile_internals(cls):
        return True  # Otherwise `torch.compile` would leave everything uncompiled.

    def start_counting(self):
        self.waits = Counter()
        self.collectives = set()
        self.matmul_sizes = set()
        self.memory.peak = self.memory.live

    def wait(self):
        self.waits[caller()] += 1

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if any(kind not in (FakeTensor, torch.Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented  # A DTensor comes back here with its local tensors.
        # With a fake mode of its own, DTensor tries an operator out on the whole sizes.
        is_trial = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
        if is_trial or operator is torch.ops.prim.device.default:
            return operator(*args, **kwargs)

        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if operator.namespace in ("c10d", "_c10d_functional"):
            self._note_collective(operator, args, tensors)
        target = kwargs.get("device")
        if not any(isinstance(tensor, FakeTensor) for tensor in tensors) and not (target and target.type == "cuda"):
            return operator(*args, **kwargs)

        result = self._run(operator, args, kwargs, tensors)
        for tensor in _on_gpu(result):
            if tensor.device != self.device:
                raise WrongDeviceError(f"{caller()} made a tensor on {tensor.device}, and not on {self.device}.")
        if not self.is_in_graph:
            self.store(result)
        elif _has_own_kernel(operator):
            self.store([tensors, result])
        return result

    def store(self, tensors):
        for tensor in _on_gpu(tensors):
            self.memory.count(tensor.untyped_storage())

    def _note_collective(self, operator, args, tensors):
        name = operator.overloadpacket.__name__
        self.collectives.add(name)
        groups = [each for each in args if isinstance(each, torch.ScriptObject) and "ProcessGroup" in str(each._type())]
        is_gloo = any(dist.ProcessGroup.unbox(group).group_desc == "gloo" for group in groups)
        if name != "barrier" and not is_gloo and any(tensor.is_cpu for tensor in tensors):
            raise WrongDeviceError(f"{caller()} gives NCCL a tensor of the host.")

    def _run(self, operator, args, kwargs, tensors):
        packet = getattr(operator, "overloadpacket", operator)
        if packet is aten._local_scalar_dense:
            self.wait()
            return self._read(args[0]).item()
        if packet is aten._to_copy and kwargs.get("device") == torch.device("cpu"):
            self._wait_unless(kwargs.get("non_blocking"))
            return self._read(args[0]).to(kwargs.get("dtype") or args[0].dtype)
        if packet is aten.copy_ and args[0].is_cpu != args[1].is_cpu:
            self._wait_unless(kwargs.get("non_blocking") or any(args[2:]))
            if args[0].is_cpu:
                return args[0].copy_(self._read(args[1]))
        if self._waits_inside(packet, tensors):
            self.wait()
        if packet in _MATMULS:
            self.matmul_sizes.update(length for tensor in tensors for length in tensor.shape)

        result = self._run_on_fakes(operator, packet, args, kwargs)
        if packet is aten._to_copy and args[0].is_cpu:
            self._wait_unless(kwargs.get("non_blocking"))
            self._sent[result] = args[0].to(result.dtype, copy=True)
        elif packet is torch.ops.c10d.allgather_ and args[1][0] in self._sent:
            self._sent.update(dict.fromkeys(args[0][0], self._sent[args[1][0]]))
        return result

    def _waits_inside(self, packet, tensors):
        """Whether the operator's CUDA kernel reads a value on the host, or fetches indices from there."""
        if packet is aten._grouped_mm:
            return not self._has_grouped_kernel
        if packet in (aten.index, aten.index_put, aten.index_put_):
            return any(tensor.is_cpu and tensor.ndim for tensor in tensors)
        return packet in (aten.nonzero, aten._linalg_check_errors, aten._linalg_eigh, aten._linalg_svd)

    def _run_on_fakes(self, operator, packet, args, kwargs):
        with self._fake:
            if packet is aten.nonzero:  # The largest result that it can have.
                return args[0].new_empty(args[0].numel(), args[0].ndim, dtype=torch.int64)
            # torch has no fake kernels for these two.
            if packet is aten._fused_adamw_:
                _require_one_device(args, kwargs)
                return None
            if operator is aten.addmm.dtype_out:
                _require_one_device(args, kwargs)
                return kwargs["out"]
            return operator(*args, **kwargs)

    def _wait_unless(self, is_non_blocking):
        if not is_non_blocking:
            self.wait()

    def _read(self, tensor):
        if tensor in self._sent:
            return self._sent[tensor]
        value = 1 if tensor.is_floating_point() or tensor.dtype == torch.bool else self.made_up_integer
        return torch.full(tensor.shape, value, dtype=tensor.dtype)


def _on_gpu(tensors):
    return [leaf for leaf in tree_leaves(tensors) if isinstance(leaf, FakeTensor) and leaf.is_cuda]


def _has_own_kernel(operator):
    """Whether the compiler calls the operator as it is, and cannot fuse it with its neighbours."""
    if operator.namespace not in ("aten", "prims"):
        return True
    return operator.overloadpacket in _MATMULS or any(word in operator.name() for word in ("attention", "convolution"))


def _require_one_device(*arguments):
    devices = {leaf.device for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)}
    if len(devices) > 1:
        raise WrongDeviceError(f"{caller()} mixes tensors of {devices}.")
