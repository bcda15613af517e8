"""Whole steps of a model that knows nothing of this library, with and without `fuse`."""

import collections
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_custom_ar as car
from benchmarks import models, rivals
from benchmarks.calls import Contenders
from benchmarks.harness.benchmark import Benchmark, Target, grid
from benchmarks.harness.contenders import Program
from benchmarks.harness.placing import Devices, Processes, Site
from benchmarks.rivals import NCCL, XLA_KERNELS
from examples import blocks, plain
from examples.blocks import Config, Layer, Params
from examples.ranks import AXIS, WHOLE
from jax_custom_ar._fuse import _compiled
from jax_custom_ar._measure.timing import Case
from jax_custom_ar._measure.workloads import WrongResult

_LAYERS, _CONTEXT, _DECODE_STEPS, _SEQUENCE, _LEARNING_RATE = 4, 256, 16, 512, 1e-3
_SPLIT_SEQUENCE = "training, sequence parallel"
Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]


class Work(NamedTuple):
    """The fields of a `Program`. `step` is first given the one line, or nothing, to apply."""

    step: Callable[[Wrap, Any, Any], Any]
    inputs: Any
    state: Callable[[], Any]
    units: int


def _zeros(mesh: Mesh, *shape: int) -> Array:
    return models.put(np.zeros(shape, np.float32), mesh, WHOLE)


def _sequences(config: Config, mesh: Mesh, rows: int) -> Array:
    length = math.gcd(rows, _SEQUENCE)
    return models.tokens(config, mesh, (rows // length, length))


def _decode(case: Case, config: Config, mesh: Mesh) -> Work:
    """Over the cache's last positions. The tokens are given, so that results can be compared."""
    steps = _DECODE_STEPS if config.hidden >= 4096 else 2

    def step(wrap: Wrap, state: Any, inputs: Any) -> Any:
        (params, tokens), forward = inputs, wrap(jax.jit(functools.partial(plain.forward, config)))

        def one(i: Array, state: Any) -> Any:
            return forward(params, tokens[i], state[1], _CONTEXT - steps + i)

        return lax.fori_loop(0, steps, one, state)

    def state() -> Any:
        logits = _zeros(mesh, case.rows, 1, config.vocab)
        return logits, models.cache(config, mesh, case.rows, _CONTEXT)

    tokens = models.tokens(config, mesh, (steps, case.rows, 1))
    return Work(step, (models.params(config, mesh), tokens), state, steps)


def _prefill(case: Case, config: Config, mesh: Mesh) -> Work:
    def step(wrap: Wrap, _: Any, inputs: Any) -> Any:
        return wrap(jax.jit(functools.partial(plain.forward, config)))(*inputs)[0]

    tokens = _sequences(config, mesh, case.rows)
    inputs = models.params(config, mesh), tokens
    return Work(step, inputs, lambda: _zeros(mesh, *tokens.shape, config.vocab), 1)


def _training(case: Case, config: Config, mesh: Mesh) -> Work:
    """A scan of checkpointed layers, its gradient, and an update. The embedding's is shown."""
    whole = NamedSharding(mesh, P())
    between = NamedSharding(mesh, P(None, AXIS)) if case.pattern == _SPLIT_SEQUENCE else whole

    def normed(x: Array, weight: Array) -> Array:
        return lax.with_sharding_constraint(blocks.rms_norm(x, weight, config.eps), whole)

    @jax.checkpoint
    def layer(x: Array, w: Layer) -> tuple[Array, None]:
        attended, _ = blocks.attention(config, w, normed(x, w.attention_norm), None, 0)
        x = x + lax.with_sharding_constraint(attended, between)
        return x + lax.with_sharding_constraint(blocks.mlp(w, normed(x, w.mlp_norm)), between), None

    def loss(params: Params, tokens: Array) -> Array:
        x = lax.with_sharding_constraint(params.embedding[tokens], between)
        x, _ = lax.scan(layer, x, params.layers[0])
        logits = jax.nn.log_softmax(blocks.logits(params, normed(x, params.final_norm)))
        return -jnp.take_along_axis(logits, jnp.roll(tokens, -1, 1)[..., None], -1).mean()

    def train(params: Params, tokens: Array) -> Any:
        gradient = jax.grad(loss)(params, tokens)
        params = jax.tree.map(lambda p, g: p - _LEARNING_RATE * g, params, gradient)
        return gradient.embedding.astype(jnp.float32), params

    def step(wrap: Wrap, state: Any, tokens: Array) -> Any:
        return wrap(jax.jit(train))(state[1], tokens)

    def state() -> Any:
        return _zeros(mesh, config.vocab, config.hidden), models.stacked_params(config, mesh)

    return Work(step, _sequences(config, mesh, case.rows), state, 1)


def require_fused(sums: int, text: str) -> None:
    kinds = collections.Counter(collective.kind for collective in _compiled.collectives(text))
    if set(kinds) != {"ours"} or kinds["ours"] < sums:
        raise WrongResult(f"its collectives are {dict(kinds)}, and should be {sums} of ours")


def _with_and_without(rival: str, case: Case, site: Site) -> Contenders:
    config, mesh = models.config(case.columns, _LAYERS), site.ranks.mesh
    assert mesh is not None
    config.check_ranks(case.world)
    make = {"decode": _decode, "prefill": _prefill}.get(case.pattern, _training)
    work, theirs, ours = make(case, config, mesh), rivals.summing_by(rival, site), {}
    # So that every rank takes the same matmuls. The second contender finds them in XLA's cache.
    theirs["options"] = theirs.get("options", {}) | {"xla_gpu_shard_autotuning": True}
    if site.has_kernels and make is _decode:
        ours["inspect"] = functools.partial(require_fused, 2 * config.layers)

    def program(wrap: Wrap, like: str | None, how: dict[str, Any]) -> Program:
        step = functools.partial(work.step, wrap)
        return Program(step, work.inputs, work.units, like, work.state, **how)

    return {rival: program(lambda f: f, None, theirs), "fuse": program(car.fuse, rival, ours)}


def _steps(about: str, cases: list[Case], goal: int | None, *targets: Target) -> Benchmark:
    contenders = functools.partial(_with_and_without, NCCL)
    return Benchmark(
        about, Processes(), cases, contenders, (NCCL,), goal, targets, figure="patterns"
    )


_DECODE = grid(["decode"], (2, 4), (1, 4, 16, 64), [4096])
_TRAINING = ("training", _SPLIT_SEQUENCE)

BENCHMARKS = {
    "decode": _steps(
        "A decode step under `fuse`, against the same step without that line, over NCCL.",
        _DECODE,
        1,
        Target(NCCL, 0.9, 1.0),
    ),
    "decode_xla": Benchmark(
        "A decode step under `fuse`, against the same step over XLA's own all-reduce kernels.",
        Devices(),
        _DECODE,
        functools.partial(_with_and_without, XLA_KERNELS),
        (XLA_KERNELS,),
        goal=1,
        targets=(Target(XLA_KERNELS, worst=1.0),),
        figure="patterns",
    ),
    "short_steps": _steps(
        "A prefill step and a training step of 256 rows, with and without `fuse`, over NCCL.",
        grid(("prefill", *_TRAINING), (2, 4), [256], [4096]),
        None,
    ),
    "prefill": _steps(
        "A prefill step of 4,096 and 16,384 rows, with and without `fuse`, over NCCL.",
        grid(["prefill"], (2, 4), (4096, 16384), [4096]),
        9,
        Target(NCCL, 0.95),
    ),
    "training": _steps(
        "A training step of 4,096 rows, with and without `fuse`, over NCCL.",
        grid(_TRAINING, (2, 4), [4096], [4096]),
        11,
        Target(NCCL, 0.97, 1.0),
    ),
}
