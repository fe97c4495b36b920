"""Rewrite the key tables of docs/job-file.md and the flavor tables of docs/models.md."""

from __future__ import annotations

import itertools
from pathlib import Path

from oellm.config.flavors import FLAVORS, flavor_shape
from oellm.config.key import Key, show
from oellm.config.schema import KEYS
from oellm.models import torch_free

DOCS = Path(__file__).parents[1] / "docs"
BEGIN, END = "<!-- Written by scripts/job_file_doc.py -->\n", "<!-- End of what the script writes -->\n"
_KINDS = {"paths": "path or list", "tables": "array of tables"}


def _values(key: Key) -> str:
    if key.choices:
        return ", ".join(f"`{choice}`" for choice in key.choices)
    limits = {"≥": key.minimum, ">": key.above, "≤": key.maximum, "<": key.below}
    bounds = ", ".join(f"{sign} {limit:,}" for sign, limit in limits.items() if limit is not None)
    return f"{_KINDS.get(key.kind, 'path' if key.path else key.kind)} {bounds}".strip()


def _meaning(key: Key) -> str:
    if key.model and not key.shared_by:
        return f"Only {key.model}. {key.help}"
    return key.help


def key_tables() -> str:
    lines = []
    for section, keys in itertools.groupby(KEYS.values(), lambda key: key.name.rpartition(".")[0]):
        lines += ["", f"### [{section}]", "", "| Key | Values | Default | Meaning |", "|---|---|---|---|"]
        for key in keys:
            default = "unset" if key.default is None else f"`{show(key.default)}`"
            lines.append(f"| `{key.name.rpartition('.')[2]}` | {_values(key)} | {default} | {_meaning(key)} |")
    return "\n".join([*lines, "", ""])


def flavor_tables() -> str:
    lines = []
    for name, flavors in FLAVORS.items():
        lines += ["", f"### {name}", "", "| Flavor | dim | Layers | Heads (KV) x width | MLP | Tied | Parameters, M |"]
        lines.append("|---|--:|--:|---|---|---|--:|")
        for flavor in flavors:
            s = flavor_shape(name, flavor)
            mlp = (
                f"{s.moe_top_k} of {s.moe_num_experts} experts of {s.moe_inter_dim}" if s.moe_enabled else s.hidden_dim
            )
            heads, tied = f"{s.n_heads} ({s.n_kv_heads}) x {s.head_dim}", "yes" if s.enable_weight_tying else ""
            lines.append(
                f"| `{flavor}` | {s.dim} | {s.n_layers} | {heads} | {mlp} | {tied} | {torch_free.describe(s).parameter_count / 1e6:,.1f} |"
            )
    return "\n".join([*lines, "", ""])


def rendered_files() -> dict[Path, str]:
    files = {}
    for path, tables in ((DOCS / "job-file.md", key_tables()), (DOCS / "models.md", flavor_tables())):
        before, _, rest = path.read_text(encoding="utf-8").partition(BEGIN)
        files[path] = before + BEGIN + tables + END + rest.partition(END)[2]
    return files


if __name__ == "__main__":
    for path, text in rendered_files().items():
        path.write_text(text, encoding="utf-8")
