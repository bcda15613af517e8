"""One rank's share of a decode layer, and the ways to get from one matmul to the next.

Attention is left out. A form with an exchange runs it for two ranks in one launch, but the matmuls
of only one, so that those have the memory to themselves as they do on a node.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_custom_ar as car
from benchmarks import programs
from jax_custom_ar._base import _native

Layer = dict[str, Array]
# From a, w, the residual, the norm's weight and the next weight: the next product and the residual.
Step = Callable[[Array, Array, Array, Array, Array], tuple[Array, Array]]
WORLD, LAYERS, _AXIS = 2, 8, "ranks"


class Share(NamedTuple):
    hidden: int
    attention: int
    qkv: int
    mlp: int


# The number after a name is that of the ranks.
MODELS = {
    "llama3-8b/8": Share(4096, 512, 768, 1792),
    "llama3-70b/8": Share(8192, 1024, 1280, 3584),
    "qwen3-32b/8": Share(5120, 1024, 1280, 3200),
    "llama3-8b/2": Share(4096, 2048, 3072, 7168),
    "llama3-70b/4": Share(8192, 2048, 2560, 7168),
}
TINY = Share(64, 64, 128, 64)


def _apart(norm: programs.Norm, transposed: bool, *arrays: Array) -> tuple[Array, Array]:
    a, w, residual, weight, then = arrays
    y, residual = norm(a @ (w.T if transposed else w), residual, weight)
    return y @ (then.T if transposed else then), residual


def _exchange(x: Array, residual: Array, weight: Array, *prefetched: Array) -> tuple[Array, Array]:
    """`all_reduce_rms_norm` under `vmap`, built by hand so that both ranks write one norm.

    To take one rank's copy could cost XLA a kernel, which a real rank would not run.
    """
    if jax.default_backend() == "cpu":
        norm, residual = programs.our_norm(WORLD * x, residual[0], weight)
        return norm, jnp.stack([residual] * WORLD)
    sizes = {
        "version": _native.ATTRIBUTE_VERSION,
        "elements": x.size,
        "columns": x.shape[-1],
        "world": WORLD,
        "ranks": WORLD,
    }
    roles = {"operands": "x residual weight", "results": "norm residual", "stacked": "residual"}
    call = jax.ffi.ffi_call(_native.TARGET, (x, residual), input_output_aliases={1: 1})
    attributes: dict[str, Any] = {name: np.int64(size) for name, size in sizes.items()} | roles
    attributes |= {"single": "norm", "exchange": "one_shot", "group": f"vmap/{WORLD}"}
    attributes["operands"] += " prefetch" * len(prefetched)
    norm, residual = call(x, residual, weight, *prefetched, eps=np.float32(1e-6), **attributes)
    return norm, residual


def _prefetching(transposed: bool, *arrays: Array) -> tuple[Array, Array]:
    return _apart(lambda *own: _exchange(*own, arrays[-1]), transposed, *arrays)


def _inside(linked: bool, transposed: bool, *arrays: Array) -> tuple[Array, Array]:
    a, w, residual, weight, then = arrays
    options: dict[str, Any] = {"then": then, "weight": weight}
    options |= {"w_transposed": transposed, "then_transposed": transposed}

    def on_rank(residual: Array) -> tuple[Array, Array]:
        if linked:
            out, product = car.matmul_all_reduce_rms_norm(
                a, w, _AXIS, residual=residual, strategy="one_shot", **options
            )
        else:
            out, product = car.matmul_rms_norm(a, w, residual=residual, **options)
        return product, out.residual

    if not linked:
        return on_rank(residual)
    return jax.vmap(on_rank, out_axes=(None, 0), axis_name=_AXIS)(residual)


def _exchange_inside(transposed: bool, *arrays: Array) -> tuple[Array, Array]:
    """Where the plan leaves the matmuls to XLA, `vmap` would run both ranks' and not just one's."""
    inside = functools.partial(_inside, True, transposed)
    types = (jax.ShapeDtypeStruct(a.shape, a.dtype) for a in arrays)
    if "matmuls and " in jax.jit(inside).lower(*types).as_text():
        return inside(*arrays)
    return FORMS[PREFETCHING](transposed, *arrays)


ALONE, XLA, NORM, NORM_INSIDE = "matmuls alone", "XLA's norm", "rms_norm", "matmul_rms_norm"
EXCHANGE, PREFETCHING, EXCHANGE_INSIDE = WITH_RANKS = "exchange", "prefetching", "with its matmuls"
FORMS: dict[str, Callable[..., tuple[Array, Array]]] = {
    ALONE: functools.partial(_apart, lambda x, residual, _: (x, residual)),
    XLA: functools.partial(_apart, programs.xla_norm),
    NORM: functools.partial(_apart, programs.our_norm),
    NORM_INSIDE: functools.partial(_inside, False),
    EXCHANGE: functools.partial(_apart, _exchange),
    PREFETCHING: _prefetching,
    EXCHANGE_INSIDE: _exchange_inside,
}


@functools.partial(jax.jit, static_argnums=(0, 1))
def weights(share: Share, transposed: bool, key: Array) -> Layer:
    h = share.hidden
    shapes = {"qkv": (h, share.qkv), "out": (share.attention, h)}
    shapes |= {"up": (h, 2 * share.mlp), "down": (share.mlp, h), "norms": (2, h)}
    keys = dict(zip(shapes, jax.random.split(key, len(shapes)), strict=True))
    drawn = {n: jax.random.normal(keys[n], s, jnp.bfloat16) for n, s in shapes.items()}
    first, second = 1 + drawn.pop("norms") / 8
    matrices = {n: (a.T if transposed else a) * len(a) ** -0.5 for n, a in drawn.items()}
    return matrices | {"first": first, "second": second}


def through(step: Step, width: int, layers: list[Layer], state: Any) -> Any:
    """`state` is a layer's first product, and the residual. Attention has `width` columns."""
    qkv, residual = state
    for w, after in zip(layers, [*layers[1:], layers[0]], strict=True):
        heads = jnp.tanh(qkv)
        mixed = heads[:, :width] + heads[:, -width:]
        both, residual = step(mixed, w["out"], residual, w["first"], w["up"])
        gate, up = jnp.split(both, 2, -1)
        inner = jnp.tanh(jax.nn.silu(gate) * up + 0.5)
        qkv, residual = step(inner, w["down"], residual, w["second"], after["qkv"])
    return qkv, residual
