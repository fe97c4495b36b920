"""A script for `run_with_transformers`: load an export as a user without oellm would, and save its logits.

Its arguments are the export and a scratch folder, which holds `tokens.safetensors` and gets `logits.safetensors`.
"""

import json
import os
import sys
from pathlib import Path


def main(export: str, scratch: Path) -> None:
    sys.modules.update(oellm=None, torchtitan=None)  # type: ignore[call-overload]
    os.environ.update(HF_MODULES_CACHE=str(scratch / "modules"), USE_HUB_KERNELS="0")
    import torch
    from safetensors.torch import load_file, save_file
    from transformers import AutoModelForCausalLM

    model, loading = AutoModelForCausalLM.from_pretrained(
        export, trust_remote_code=True, dtype=torch.float32, output_loading_info=True
    )
    tokens = load_file(scratch / "tokens.safetensors")["tokens"]
    with torch.no_grad():
        save_file({"logits": model(tokens).logits.contiguous()}, scratch / "logits.safetensors")
    print(json.dumps(sorted({*loading["missing_keys"], *loading["unexpected_keys"]})))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
