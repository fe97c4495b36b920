"""A CUDA graph for CPUs: the operations are recorded once, and replayed on the same memory without Python."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if operation is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("The host waits for the device")
        assert operation.namespace != "c10d", "A graph must hold no collective."
        result = operation(*arguments, **options or {})
        if not operation.is_view and torch.Tag.inplace_view not in operation.tags:
            # An alias keeps its memory, whatever Python later does to the tensor.
            aliases = tree_map_only(torch.Tensor, torch.Tensor.detach, (arguments, options or {}, result))
            self.calls.append((operation, *aliases))
        return result


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def capture(work, device):
    """Stands in for `oellm.training.capture.capture`, and calls `work` twice as that does."""
    work()
    with _Recorder() as recorder:
        work()
    tensors = _tensors(recorder.calls)
    addresses = [tensor.data_ptr() for tensor in tensors]

    @torch.no_grad()
    def replay():
        assert [tensor.data_ptr() for tensor in tensors] == addresses, "A tensor has moved since the capture."
        for operation, arguments, options, recorded in recorder.calls:
            for place, result in zip(_tensors(recorded), _tensors(operation(*arguments, **options)), strict=True):
                place.copy_(result)

    return replay
