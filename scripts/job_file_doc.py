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


def _flavor_row(name: str, flavor: str) -> str:
    shape = flavor_shape(name, flavor)
    heads = f"{shape.n_heads} ({shape.n_kv_heads}) x {shape.head_dim}"
    mlp = str(shape.hidden_dim)
    if shape.moe_enabled:
        mlp = f"{shape.moe_top_k} of {shape.moe_num_experts} experts of {shape.moe_inter_dim}"
    tied = "yes" if shape.enable_weight_tying else ""
    millions = torch_free.describe(shape).parameter_count / 1e6
    return f"| `{flavor}` | {shape.dim} | {shape.n_layers} | {heads} | {mlp} | {tied} | {millions:,.1f} |"


def flavor_tables() -> str:
    lines = []
    for name, flavors in FLAVORS.items():
        lines += ["", f"### {name}", "", "| Flavor | dim | Layers | Heads (KV) x width | MLP | Tied | Parameters, M |"]
        lines.append("|---|--:|--:|---|---|---|--:|")
        lines += [_flavor_row(name, flavor) for flavor in flavors]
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
