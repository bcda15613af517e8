"""A tensor-parallel Llama decoder with a KV cache.

Each rank holds some attention heads and a slice of the MLP, so both halves of a layer end in a
partial sum. Summing it, adding the residual and normalising for the next half is one fused call.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

import jax_custom_ar as car
from examples.ranks import AXIS, SPLIT, WHOLE, Ranks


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


@dataclass(frozen=True)
class Fused:
    """The step between half-layers as one call. Both methods return (norm, residual)."""

    strategy: str = "auto"
    shard_residual: bool = False

    def start(self, x: Array, weight: Array, eps: float) -> tuple[Array, Array]:
        out = car.rms_norm(x, weight=weight, eps=eps, round_before_weight=True)
        assert out.norm is not None
        return out.norm, car.split_rows(x, AXIS) if self.shard_residual else x

    def reduce(self, x: Array, residual: Array, weight: Array, eps: float) -> tuple[Array, Array]:
        out = car.all_reduce_rms_norm(
            x,
            AXIS,
            residual=residual,
            weight=weight,
            eps=eps,
            round_before_weight=True,
            shard_residual=self.shard_residual,
            strategy=self.strategy,
        )
        assert out.norm is not None
        return out.norm, out.residual


@dataclass(frozen=True)
class Unfused:
    """The same step as a model would spell it without this library."""

    def start(self, x: Array, weight: Array, eps: float) -> tuple[Array, Array]:
        return _rms_norm(x, weight, eps), x

    def reduce(self, x: Array, residual: Array, weight: Array, eps: float) -> tuple[Array, Array]:
        residual = residual + lax.psum(x, AXIS)
        return _rms_norm(residual, weight, eps), residual


Reduction = Fused | Unfused


def forward(
    config: Config,
    reduction: Reduction,
    params: Params,
    tokens: Array,
    cache: Cache | None = None,
    position: ArrayLike = 0,
) -> tuple[Array, Cache | None]:
    """One rank's pass over `tokens` [batch, n], the first of which is at `position`.

    Returns float32 logits [batch, n, vocab] and the updated cache, which must be at least
    `position + n` long. Without a cache the tokens attend only to one another, as in training.
    """
    # A reduction applies the norm of whatever comes after it.
    norms = [layer.attention_norm for layer in params.layers] + [params.final_norm]
    x, residual = reduction.start(params.embedding[tokens], norms[0], config.eps)
    updated = []
    for i, layer in enumerate(params.layers):
        x, seen = _attention(config, layer, x, None if cache is None else cache[i], position)
        x, residual = reduction.reduce(x, residual, layer.mlp_norm, config.eps)
        x, residual = reduction.reduce(_mlp(layer, x), residual, norms[i + 1], config.eps)
        updated.append(seen)
    head = params.embedding if params.head is None else params.head
    logits = _einsum("bnh,vh->bnv", x, head, preferred_element_type=jnp.float32)
    return logits, None if cache is None else tuple(updated)


def parallel_forward(config: Config, reduction: Reduction, ranks: Ranks) -> Callable[..., Any]:
    """`forward` on all ranks: (params, tokens, cache, position) -> (logits, cache). Not jitted."""
    config.check_ranks(ranks.size)
    return ranks.map(
        partial(forward, config, reduction),
        in_specs=(param_specs(config), WHOLE, SPLIT, WHOLE),
        out_specs=(WHOLE, SPLIT),
    )


def param_specs(config: Config) -> Params:
    layer = Layer._make(WHOLE if name.endswith("norm") else SPLIT for name in Layer._fields)
    return Params(WHOLE, (layer,) * config.layers, WHOLE, WHOLE)


def random_params(config: Config, key: Array, dtype: DTypeLike) -> Params:
    """Untrained parameters with a tied head, scaled so that activations stay near 1."""
    keys = iter(jax.random.split(key, 1 + 7 * config.layers))

    def matrix(rows: int, fan_in: int = config.hidden) -> Array:
        return (jax.random.normal(next(keys), (rows, config.hidden)) * fan_in**-0.5).astype(dtype)

    def layer() -> Layer:
        query_rows, kv_rows = config.heads * config.head_dim, config.kv_heads * config.head_dim
        return Layer(
            attention_norm=jnp.ones(config.hidden, dtype),
            query=matrix(query_rows),
            key=matrix(kv_rows),
            value=matrix(kv_rows),
            output=matrix(query_rows, fan_in=query_rows),
            mlp_norm=jnp.ones(config.hidden, dtype),
            gate=matrix(config.intermediate),
            up=matrix(config.intermediate),
            down=matrix(config.intermediate, fan_in=config.intermediate),
        )

    layers = tuple(layer() for _ in range(config.layers))
    return Params(matrix(config.vocab), layers, jnp.ones(config.hidden, dtype))


def empty_cache(config: Config, ranks: Ranks, batch: int, length: int, dtype: DTypeLike) -> Cache:
    shape = (config.kv_heads, batch, length, config.head_dim)
    cache = tuple((jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in range(config.layers))
    return ranks.place(cache, SPLIT)


def _attention(
    config: Config, layer: Layer, x: Array, past: KeysValues | None, position: ArrayLike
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
    return _einsum("kbgnd,kgdh->bnh", mixed, layer.output.reshape(by_query_head)), (key, value)


def _mlp(layer: Layer, x: Array) -> Array:
    gate, up = (_einsum("bnh,fh->bnf", x, w) for w in (layer.gate, layer.up))
    return _einsum("bnf,fh->bnh", jax.nn.silu(gate) * up, layer.down)


def _rotate(x: Array, positions: Array, theta: float) -> Array:
    """Rotary embedding of [..., n, d], pairing feature i with i + d/2 as the checkpoints do."""
    half = x.shape[-1] // 2
    angles = positions[:, None] * theta ** (-jnp.arange(half, dtype=jnp.float32) / half)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    low, high = x[..., :half], x[..., half:]
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1).astype(x.dtype)


def _rms_norm(x: Array, weight: Array, eps: float) -> Array:
    wide = x.astype(jnp.float32)
    variance = jnp.mean(wide**2, axis=-1, keepdims=True)
    return weight * (wide * lax.rsqrt(variance + eps)).astype(x.dtype)


def _einsum(spec: str, a: Array, b: Array, **options: Any) -> Array:
    # By default a GPU multiplies float32 as TF32, which keeps only 10 bits of mantissa.
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    return jnp.einsum(spec, a, b, precision=precision, **options)
