"""Our call of fla-core's real kernels, which Triton's interpreter runs on the CPU: `make test-kernels`."""

import sys
from pathlib import Path

import pytest

from tests.support.commands import ROOT, run

KERNELS = Path(sys.prefix) / "kernels"
# The interpreter cannot multiply in bf16, so this uses float16, whose rounding is an eighth as large.
SCRIPT = """
import sys
import fla.ops.gated_delta_rule
import torch
from triton.runtime.autotuner import Autotuner

from oellm.config.flavors import flavor_shape
from oellm.models import delta_kernels

class Index(int):  # A compiled kernel's loop index is a tensor, and the interpreter's is an int.
    def to(self, dtype):
        return int(self)

for name, module in list(sys.modules.items()):
    if name.startswith("fla.ops."):
        module.range = lambda *bounds: map(Index, range(*bounds))
Autotuner._bench = lambda *arguments, **options: [1.0, 1.0, 1.0]  # There is no card to time.

sizes = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 32, "linear_value_head_dim": 48}
shape = flavor_shape("qwen3_custom", "0.6B", layer_types=["linear_attention"], **sizes)
delta_kernels.TOLERANCE = 1e-3
problem = delta_kernels.kernel_problem(shape, torch.device("cpu"), torch.float16)
assert problem is None, problem

# The compiler relies on the sizes, types and strides that the operators declare.
(q, k, v, log_decay, beta), _ = delta_kernels._trial_inputs(shape, torch.device("cpu"), torch.float16, 1)
inputs = [each[:1, 1:20].clone() for each in (q, k, v, log_decay, beta)]
torch.library.opcheck(delta_kernels._forward, inputs, test_utils="test_faketensor")
output, inputs[3], solution = delta_kernels._forward(*inputs)
torch.library.opcheck(delta_kernels._gradients, (output, inputs, solution), test_utils="test_faketensor")
"""


@pytest.mark.thorough
@pytest.mark.skipif(not KERNELS.is_dir(), reason="fla-core and Triton are missing: `make test-kernels` installs them")
def test_the_kernels_pass_the_check_of_the_start():
    run([sys.executable, "-c", SCRIPT], env={"PYTHONPATH": f"{ROOT}:{KERNELS}", "TRITON_INTERPRET": 1})
