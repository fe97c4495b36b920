"""Named model shapes. Torch-free, so that a login node can size a job."""

from __future__ import annotations

from dataclasses import asdict, dataclass, fields, replace

from oellm.config.job import Job
from oellm.errors import suggestion


@dataclass(frozen=True)
class Shape:
    """Each field is also the key `model.<field>`."""

    dim: int
    n_layers: int
    n_heads: int
    n_kv_heads: int
    head_dim: int
    hidden_dim: int
    rope_theta: float = 1e6
    enable_weight_tying: bool = False
    vocab_size: int = 151936
    qk_norm: bool = True
    norm_eps: float = 1e-6
    depth_init: bool = True

    @property
    def _block_matrix_parameters(self) -> int:
        attention = 2 * self.dim * self.head_dim * (self.n_heads + self.n_kv_heads)
        return attention + 3 * self.dim * self.hidden_dim

    @property
    def parameters(self) -> int:
        """A tied matrix counts once."""
        norms = 2 * self.dim + (2 * self.head_dim if self.qk_norm else 0)
        embeddings = self.vocab_size * self.dim * (1 if self.enable_weight_tying else 2)
        return self.n_layers * (self._block_matrix_parameters + norms) + self.dim + embeddings

    def flops_per_token(self, seq_len: int) -> int:
        """Forward and backward. By convention attention gets no discount for being causal."""
        matrices = self.n_layers * self._block_matrix_parameters + self.vocab_size * self.dim
        return 6 * matrices + 12 * self.n_layers * self.n_heads * self.head_dim * seq_len


# Titan-OELLM's names, at the shapes that it declares. From 1.7B up they are not Qwen's published shapes.
FLAVORS = {
    "debugmodel": Shape(128, 2, 2, 2, 64, 512, rope_theta=1e4),
    "125M": Shape(512, 18, 4, 4, 128, 2048),
    "125M768": Shape(768, 12, 12, 6, 64, 3072, rope_theta=5e5, enable_weight_tying=True),
    "130Msci": Shape(576, 18, 9, 9, 64, 2304, rope_theta=5e5, enable_weight_tying=True, vocab_size=50432),
    "0.5B": Shape(896, 24, 14, 2, 64, 4864),
    "0.6B": Shape(1024, 28, 16, 8, 128, 3072),
    "1.7B": Shape(1536, 28, 12, 2, 128, 8960),
    "1.7Bsci": Shape(2048, 24, 32, 32, 64, 8192),
    "4B": Shape(2560, 36, 20, 4, 128, 13824),
    "8B": Shape(3584, 36, 28, 4, 128, 18944),
    "14B": Shape(5120, 40, 40, 8, 128, 13824),
    "32B": Shape(5120, 64, 40, 8, 128, 27648),
}


def resolve_shape(job: Job, tokenizer_vocab_size: int) -> Shape:
    """The flavor under the keys that the user wrote. Fills the other shape keys of `job` in."""
    flavor = job["model.flavor"]
    if flavor not in FLAVORS:
        hint = suggestion(flavor, FLAVORS)
        raise job.error("model.flavor", f'must be one of {", ".join(FLAVORS)}, not "{flavor}".{hint}')
    keys = job.section("model")
    written = {field.name: keys[field.name] for field in fields(Shape) if keys[field.name] is not None}
    shape = replace(FLAVORS[flavor], **{"vocab_size": tokenizer_vocab_size, **written})
    if shape.n_heads % shape.n_kv_heads:
        raise job.error(
            "model.n_heads", f"= {shape.n_heads} must be a multiple of model.n_kv_heads = {shape.n_kv_heads}."
        )
    if shape.head_dim % 2:
        raise job.error("model.head_dim", f"= {shape.head_dim} must be even: RoPE rotates pairs of channels.")
    for name, value in asdict(shape).items():
        job[f"model.{name}"] = value
    return shape
