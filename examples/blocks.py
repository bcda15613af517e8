"""Llama's parameters and arithmetic, in plain JAX. Both forms of the model are made of these."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding
from jax.typing import ArrayLike


@dataclass(frozen=True)
class Config:
    vocab: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float = 1e-5
    rope_theta: float = 10_000.0

    def check_ranks(self, size: int) -> None:
        fits = [w for w in range(1, self.kv_heads + 1) if self.kv_heads % w == 0]
        fits = [w for w in fits if self.intermediate % w == 0]
        if size not in fits:
            raise ValueError(
                f"ranks is {size}, which does not divide both {self.kv_heads} KV heads and "
                f"{self.intermediate} MLP features; pass one of {fits}"
            )


class Layer(NamedTuple):
    """Every matrix is [features, hidden], so a rank's share is a block of whole rows."""

    attention_norm: Any
    query: Any
    key: Any
    value: Any
    output: Any
    mlp_norm: Any
    gate: Any
    up: Any
    down: Any


class Params(NamedTuple):
    embedding: Any  # [vocab, hidden]
    layers: tuple[Layer, ...]
    final_norm: Any
    head: Any = None  # [vocab, hidden]; None ties it to the embedding


KeysValues = tuple[Array, Array]  # each [kv_heads, batch, length, head_dim], split by head
Cache = tuple[KeysValues, ...]  # one entry for each layer


def attention(
    config: Config,
    layer: Layer,
    x: Array,
    past: KeysValues | None,
    position: ArrayLike,
    out_sharding: NamedSharding | None = None,
) -> tuple[Array, KeysValues]:
    # Indices: k KV heads, g query heads for each, b batch, n new tokens, s tokens seen, d head_dim.
    group, head_dim = config.heads // config.kv_heads, config.head_dim
    by_query_head = (-1, group, head_dim, config.hidden)
    by_kv_head = (-1, head_dim, config.hidden)
    positions = jnp.arange(x.shape[1]) + position

    query = _einsum("bnh,kgdh->kbgnd", x, layer.query.reshape(by_query_head))
    key = _einsum("bnh,kdh->kbnd", x, layer.key.reshape(by_kv_head))
    value = _einsum("bnh,kdh->kbnd", x, layer.value.reshape(by_kv_head))
    query, key = (_rotate(v, positions, config.rope_theta) for v in (query, key))

    key_positions = positions
    if past is not None:
        key = lax.dynamic_update_slice_in_dim(past[0], key, position, axis=2)
        value = lax.dynamic_update_slice_in_dim(past[1], value, position, axis=2)
        key_positions = jnp.arange(key.shape[2])

    scores = _einsum("kbgnd,kbsd->kbgns", query, key).astype(jnp.float32) * head_dim**-0.5
    scores = jnp.where(key_positions <= positions[:, None], scores, -jnp.inf)
    mixed = _einsum("kbgns,kbsd->kbgnd", jax.nn.softmax(scores).astype(x.dtype), value)
    output = layer.output.reshape(by_query_head)
    return _einsum("kbgnd,kgdh->bnh", mixed, output, out_sharding=out_sharding), (key, value)


def mlp(layer: Layer, x: Array, out_sharding: NamedSharding | None = None) -> Array:
    gate, up = (_einsum("bnh,fh->bnf", x, w) for w in (layer.gate, layer.up))
    return _einsum("bnf,fh->bnh", jax.nn.silu(gate) * up, layer.down, out_sharding=out_sharding)


def rms_norm(x: Array, weight: Array, eps: float) -> Array:
    wide = x.astype(jnp.float32)
    variance = jnp.mean(wide**2, axis=-1, keepdims=True)
    return weight * (wide * lax.rsqrt(variance + eps)).astype(x.dtype)


def logits(params: Params, x: Array) -> Array:
    head = params.embedding if params.head is None else params.head
    return _einsum("bnh,vh->bnv", x, head, preferred_element_type=jnp.float32)


def _rotate(x: Array, positions: Array, theta: float) -> Array:
    """Rotary embedding of [..., n, d], pairing feature i with i + d/2 as the checkpoints do."""
    half = x.shape[-1] // 2
    angles = positions[:, None] * theta ** (-jnp.arange(half, dtype=jnp.float32) / half)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    low, high = x[..., :half], x[..., half:]
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1).astype(x.dtype)


def _einsum(spec: str, a: Array, b: Array, **options: Any) -> Array:
    # By default a GPU multiplies float32 as TF32, which keeps only 10 bits of mantissa.
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    return jnp.einsum(spec, a, b, precision=precision, **options)
