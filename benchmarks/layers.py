"""One rank's share of a layer, with the GPU to itself as on a node. Attention is left out."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import jax_custom_ar as car
from benchmarks import models
from benchmarks.calls import Contenders
from benchmarks.harness.benchmark import Benchmark, Target, grid
from benchmarks.harness.contenders import Program
from benchmarks.harness.placing import Mirrored, Site, Vmap
from jax_custom_ar._base import _config
from jax_custom_ar._measure.ranks import AXIS, Ranks
from jax_custom_ar._measure.timing import Case
from jax_custom_ar._measure.workloads import xla_rms_norm

Layer = dict[str, Array]
# From a, w, the residual, the norm's weight and the next weight: the next matmul and the residual.
Joint = Callable[[Array, Array, Array, Array, Array], tuple[Array, Array]]
# The weights of so many decode layers do not fit the L2 cache.
_DECODE_LAYERS, _DECODE_TRIPS, _LONG_LAYERS = 8, 24, 2
_NO_LINK, _IN_TURN, _OVERLAPPED = "no link", "the calls in turn", "fuse"


@functools.lru_cache(maxsize=1)
def _weights(hidden: int, world: int, layers: int) -> list[Layer]:
    config = models.config(hidden, layers)
    attention, mlp = config.heads * config.head_dim // world, config.intermediate // world
    qkv = attention + 2 * config.kv_heads * config.head_dim // world
    shapes = {"qkv": (hidden, qkv), "out": (attention, hidden), "up": (hidden, 2 * mlp)}
    shapes |= {"down": (mlp, hidden), "norms": (2, hidden)}

    @jax.jit
    def layer(key: Array) -> Layer:
        keys = dict(zip(shapes, jax.random.split(key, len(shapes)), strict=True))
        drawn = {n: jax.random.normal(keys[n], s, jnp.bfloat16) for n, s in shapes.items()}
        first, second = 1 + drawn.pop("norms") / 8
        return {n: a * len(a) ** -0.5 for n, a in drawn.items()} | {
            "first": first,
            "second": second,
        }

    return [layer(jax.random.key(index)) for index in range(config.layers)]


def _equal_rows(seed: int, rows: int, columns: int) -> Array:
    """As mirrored ranks need them."""
    return jnp.tile(jax.random.normal(jax.random.key(seed), (columns,), jnp.bfloat16), (rows, 1))


def _through(joint: Joint, layers: list[Layer], state: Any) -> Any:
    """`state` is a layer's first matmul, and the residual."""
    qkv, residual = state
    for w, after in zip(layers, [*layers[1:], layers[0]], strict=True):
        heads, width = jnp.tanh(qkv), len(w["out"])
        mixed = heads[:, :width] + heads[::-1, -width:]  # Attention needs all rows.
        both, residual = joint(mixed, w["out"], residual, w["first"], w["up"])
        gate, up = jnp.split(both, 2, -1)
        inner = jnp.tanh(jax.nn.silu(gate) * up + 0.5)
        qkv, residual = joint(inner, w["down"], residual, w["second"], after["qkv"])
    return qkv, residual


def _around(norm: models.Norm) -> Joint:
    def joint(a: Array, w: Array, residual: Array, weight: Array, then: Array) -> Any:
        y, residual = norm(a @ w, residual, weight)
        return y @ then, residual

    return joint


def _with_matmuls(call: Callable[..., Any]) -> Joint:
    def joint(a: Array, w: Array, residual: Array, weight: Array, then: Array) -> Any:
        out, following = call(a, w, residual=residual, weight=weight, then=then)
        return following, out.residual

    return joint


def _exchange(x: Array, residual: Array, weight: Array, strategy: str = "auto") -> Any:
    out = car.all_reduce_rms_norm(x, AXIS, residual=residual, weight=weight, strategy=strategy)
    return out.norm, out.residual


def _on_the_rank(ranks: Ranks, function: Callable[..., Any], check_vma: bool = False) -> Any:
    """A program's step. The mesh has one device, so a rank's arrays are the whole ones."""
    if ranks.mesh is None:
        return lambda _, inputs: function(*inputs)
    specs: dict[str, Any] = {"in_specs": jax.P(), "out_specs": jax.P(), "check_vma": check_vma}
    return lambda _, inputs: jax.shard_map(function, mesh=ranks.mesh, **specs)(*inputs)


def _decode(case: Case, site: Site, world: int, joints: dict[str, Joint]) -> Contenders:
    """The first joint is the one that the others are held to, after one trip."""
    layers = _weights(case.columns, world, _DECODE_LAYERS)
    state = _equal_rows(0, case.rows, layers[0]["qkv"].shape[1]), _equal_rows(1, *case[2:4])
    trips, (first, *_) = 1 if site.options.tiny else _DECODE_TRIPS, joints

    def looped(joint: Joint, layers: list[Layer], state: Any) -> Any:
        def trip(i: int, carried: Any) -> Any:
            state = _through(joint, layers, carried[1])
            return jnp.where(i == 0, state[0], carried[0]), state

        return lax.fori_loop(0, trips, trip, (state[0], state))[0]

    return {
        name: Program(
            _on_the_rank(site.ranks, functools.partial(looped, joint)),
            (layers, state),
            trips * len(layers),
            None if name == first else first,
            runs=2,
        )
        for name, joint in joints.items()
    }


def _norms(case: Case, site: Site) -> Contenders:
    joints = {"XLA": _around(models.xla_norm), "rms_norm": _around(models.our_norm)}
    joints["matmul_rms_norm"] = _with_matmuls(car.matmul_rms_norm)
    return _decode(case, site, 8, joints)


def _exchanges(case: Case, site: Site) -> Contenders:
    inside = functools.partial(car.matmul_all_reduce_rms_norm, axis_name=AXIS)
    joints = {_NO_LINK: _around(lambda x, *rest: models.xla_norm(case.world * x, *rest))}
    joints |= {"the call alone": _around(_exchange), "with its matmuls": _with_matmuls(inside)}
    return _decode(case, site, case.world, joints)


def _start_and_finish(case: Case, site: Site) -> Contenders:
    def call(x: Array, w: Layer) -> Any:
        return car.all_reduce_rms_norm(x, AXIS, weight=w["first"], strategy="deterministic").norm

    def work(h: Array, w: Layer) -> Array:
        return (h @ w["down"].T) @ w["down"]

    def whole(x: Array, h: Array, w: Layer) -> tuple[Any, Array]:
        norm, h = lax.optimization_barrier((call(x, w), h))
        return lax.optimization_barrier((norm, work(h, w)))

    def around(x: Array, h: Array, w: Layer) -> tuple[Any, Array]:
        pending, h = car.start(call, x, w, before=h)
        h = work(h, w)
        return car.finish(pending, after=h), h

    def beside(x: Array, h: Array, w: Layer) -> tuple[Any, Array]:
        pending, _ = car.start(call, x, w)
        h = pending.beside(functools.partial(work, w=w), h)
        return car.finish(pending), h

    def looped(step: Callable[..., Any], layers: list[Layer], x: Array) -> Any:
        def trip(_: int, state: Any) -> Any:
            for w in layers:
                x, h = step(*state, w)
                state = x, jnp.tanh(h)
            return state

        return lax.fori_loop(0, trips, trip, (x, x))

    layers = _weights(case.columns, case.world, _DECODE_LAYERS)
    trips = 1 if site.options.tiny or case.rows > 256 else _DECODE_TRIPS
    inputs = (layers, _equal_rows(0, *case[2:4]))
    return {
        name: Program(
            _on_the_rank(site.ranks, functools.partial(looped, step)),
            inputs,
            trips * len(layers),
            like,
        )
        for name, step, like in (
            ("one call", whole, None),
            ("`before` and `after`", around, "one call"),
            ("`beside`", beside, "one call"),
        )
    }


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _scaled(forwards: int, backwards: int, x: Array) -> Array:
    """What a sum of equal ranks does to a value, or to its gradient, with no exchange."""
    return forwards * x


_scaled.defvjp(lambda f, _, x: (f * x, None), lambda _, b, __, gradient: (b * gradient,))


def _long(case: Case, site: Site) -> Contenders:
    return {**long_programs(case, site.ranks, _LONG_LAYERS)}


def long_programs(case: Case, ranks: Ranks, count: int) -> dict[str, Program]:
    """So many layers with no link, with their calls in turn, and as `fuse` arranges them."""

    def joint(name: str, a: Array, w: Array, residual: Array, weight: Array, then: Array) -> Any:
        world = case.world if name == _NO_LINK else 1
        residual += lax.psum(_scaled(world, 1, a @ w) if world > 1 else a @ w, AXIS)
        y = xla_rms_norm(residual, weight, residual.dtype)
        return (_scaled(1, world, y) if world > 1 else y) @ then, residual

    def run(name: str, layers: list[Layer], qkv: Array, residual: Array) -> Any:
        def own(a: Array) -> Array:
            return lax.pcast(a, AXIS, to="varying")

        def forward(layers: list[Layer], qkv: Array) -> Any:
            return _through(functools.partial(joint, name), layers, (qkv, residual))[::-1]

        def step(layers: list[Layer], qkv: Array) -> Any:
            if case.pattern == "prefill":
                return forward(layers, qkv)
            results, backward = jax.vjp(forward, layers, qkv)
            return backward(results)[::-1]

        layers = [{k: own(a) if a.ndim == 2 else a for k, a in w.items()} for w in layers]
        with _config.overridden(OVERLAP="0" if name == _IN_TURN else _config.overlap()):
            results = (step if name == _NO_LINK else car.fuse(step, strategy="two_shot"))(
                layers, own(qkv)
            )
        # XLA's sum over the one device only changes the type.
        return lax.psum(results, AXIS)

    layers = _weights(case.columns, case.world, count)
    rows = _equal_rows(0, case.rows, layers[0]["qkv"].shape[1]), _equal_rows(1, *case[2:4])
    steps = {
        name: _on_the_rank(ranks, functools.partial(run, name), True)
        for name in (_NO_LINK, _IN_TURN, _OVERLAPPED)
    }
    return {
        name: Program(
            step,
            (layers, *rows),
            len(layers),
            None if name == _NO_LINK else _NO_LINK,
            shown=lambda state: jax.tree.leaves(state)[0][-16:],
        )
        for name, step in steps.items()
    }


_DECODE_ROWS, _HIDDEN = (1, 4, 16, 64), (4096, 5120, 8192)

BENCHMARKS = {
    "layer_norms": Benchmark(
        "An eighth of a decode layer with no exchange, with our norms in the place of XLA's.",
        Vmap(),
        grid(["decode layer"], [1], _DECODE_ROWS, _HIDDEN),
        _norms,
        ("XLA",),
    ),
    "decode_layer": Benchmark(
        "A decode layer with its exchanges, against the same layer with none.",
        Mirrored(),
        grid(["decode layer"], [8], _DECODE_ROWS, _HIDDEN),
        _exchanges,
        (_NO_LINK,),
    ),
    "start_and_finish": Benchmark(
        "A call beside two independent matmuls: as a start and its finish, against one call.",
        Mirrored(),
        grid(["decode layer"], [8], [16], [4096])
        + grid(["prefill layer"], [8], (2048, 8192), [4096]),
        _start_and_finish,
        ("one call",),
        figure="patterns",
    ),
    "long_layer": Benchmark(
        "A prefill layer and a training layer under `fuse`, against the same calls in turn, and "
        "against the layer with no link.",
        Mirrored(),
        grid(("prefill", "training"), [4], (4096, 16384), [4096])
        + grid(("prefill", "training"), [8], (4096, 16384), [8192]),
        _long,
        (_IN_TURN, _NO_LINK),
        goal=12,
        targets=(Target(_IN_TURN, 0.88, 1.0), Target(_NO_LINK, 1.15)),
        figure="patterns",
    ),
}
