"""Small decoders in the styles of public models, none of which mentions the library."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.support.unfused import F32, normal, rms_norm

ROWS, LENGTH, H, FEATURES, VOCAB, LAYERS = 4, 2, 16, 32, 12, 2
AXES = {"auto": (AxisType.Auto,) * 2, "explicit": (AxisType.Explicit,) * 2}
AXES["mixed"] = (AxisType.Explicit, AxisType.Auto)


@dataclasses.dataclass(frozen=True)
class Style:
    """Attributes:
    sum: "matmul", "heads", "scaled" (int8 weights), "biased", "psum" (in a small `shard_map`) or
      "experts" (that, beside a shared expert's matmul).
    hidden: whether "tp" splits the hidden axis of the activations and of the norms' weights.
    fsdp: whether "dp" splits the weights too.
    table: whether "tp" splits the vocabulary.
    blocks: how many times a layer norms, multiplies and adds.
    """

    axes: str = "auto"
    shape: tuple[int, int] = (2, 2)
    sum: str = "matmul"
    hidden: bool = False
    fsdp: bool = False
    table: bool = False
    sandwich: bool = False
    scan: bool = False
    policy: str | None = None
    blocks: int = 1

    def __str__(self):
        fields = dataclasses.fields(self)
        changed = (
            (f.name, getattr(self, f.name))
            for f in fields[1:]
            if getattr(self, f.name) != f.default
        )
        return "-".join(
            [self.axes, *(k if v is True else str(v).replace(" ", "") for k, v in changed)]
        )

    def mesh(self, devices=None):
        devices = (devices or jax.devices())[: np.prod(self.shape)]
        return jax.sharding.Mesh(np.reshape(devices, self.shape), ("dp", "tp"), AXES[self.axes])


POLICIES = {
    "nothing": None,
    "names": jax.checkpoint_policies.save_only_these_names("out"),
    "dots": jax.checkpoint_policies.dots_saveable,
}


class Model:
    def __init__(self, style, mesh=None):
        self.style, self.mesh = style, mesh or style.mesh()
        self.columns = "tp" if style.hidden else None

    def arguments(self):
        style, stored = self.style, "dp" if self.style.fsdp else None

        def put(array, *spec):
            sharding = NamedSharding(self.mesh, P(*spec))
            return jax.make_array_from_callback(array.shape, sharding, lambda i: array[i])

        def layers(seed, *shape, spec, scale=1.0, offset=0.0):
            values = offset + scale * normal(seed, LAYERS, *shape)
            if style.scan:
                return put(values, None, *spec)
            return [put(value, *spec) for value in values]

        vector = {"spec": [self.columns], "scale": 0.2, "offset": 1}
        params = {
            "up": layers(0, H, FEATURES, spec=[stored, "tp"], scale=H**-0.5),
            "down": layers(1, FEATURES, H, spec=["tp", stored], scale=FEATURES**-0.5),
            **{name: layers(i, H, **vector) for i, name in enumerate(("norm", "post", "extra"), 2)},
        }
        ends = {
            "table": put(normal(5, VOCAB, H), "tp" if style.table else None),
            "final": put(1 + normal(6, H) / 5, self.columns),
            "head": put(normal(7, H, VOCAB) / 4, None, "tp"),
        }
        tokens = np.arange(ROWS * LENGTH, dtype=np.int32).reshape(ROWS, LENGTH)
        return {"layers": params} | ends, put(tokens, "dp")

    def _typed(self, *spec):
        """`spec`, less the axes that are automatic, or None if all are."""
        explicit = self.mesh.explicit_axes
        return (
            NamedSharding(self.mesh, P(*(a if a in explicit else None for a in spec)))
            if explicit
            else None
        )

    def _place(self, x):
        spec = ("dp", None, self.columns)
        if self.mesh.explicit_axes:
            x = jax.reshard(x, self._typed(*spec))
        if self.style.axes == "auto":
            x = lax.with_sharding_constraint(x, NamedSharding(self.mesh, P(*spec)))
        return x

    def _times(self, formula, a, w, last):
        out = self._typed("dp", None, last)
        return jnp.einsum(formula, a, w, precision="highest", out_sharding=out)

    def _by_psum(self, a, w):
        def own(a, w):
            flat = jnp.matmul(a.reshape(-1, a.shape[-1]), w, precision="highest")
            return lax.psum(flat, "tp").reshape(*a.shape[:-1], H)

        specs = P("dp", None, "tp"), P("tp")
        w = jax.reshard(w, self._typed("tp")) if self.mesh.explicit_axes else w
        return jax.shard_map(own, mesh=self.mesh, in_specs=specs, out_specs=P("dp"))(a, w)

    def _down(self, a, p):
        kind = self.style.sum
        if kind == "psum":
            return self._by_psum(a, p["down"])
        if kind == "heads":
            heads = a.reshape(ROWS, LENGTH, 4, -1), p["down"].reshape(4, -1, H)
            return self._times("btnd,ndh->bth", *heads, self.columns)
        if kind == "scaled":
            codes = jnp.round(p["down"] * 64).astype(jnp.int8)
            return self._times("btf,fh->bth", a, codes.astype(F32), self.columns) * (
                p["extra"] / 64
            )
        out = self._times("btf,fh->bth", a, p["down"], self.columns)
        if kind == "experts":
            return self._place(self._by_psum(a * a, p["down"])) + out
        return out + p["extra"] if kind == "biased" else out

    def layer(self, h, p):
        for _ in range(self.style.blocks):
            h = self._block(h, p)
        return h

    def _block(self, h, p):
        y = self._place(rms_norm(self._place(h), p["norm"]))
        out = self._down(jnp.tanh(self._times("bth,hf->btf", y, p["up"], "tp")), p)
        out = self._place(checkpoint_name(out, "out") if self.style.policy == "names" else out)
        return h + (rms_norm(out, p["post"]) if self.style.sandwich else out)

    def __call__(self, params, tokens):
        style, layers = self.style, params["layers"]
        layer = (
            jax.checkpoint(self.layer, policy=POLICIES[style.policy])
            if style.policy
            else self.layer
        )
        h = self._place(params["table"].at[tokens].get(out_sharding=self._typed("dp", None, None)))
        if style.scan:
            h, _ = lax.scan(lambda h, p: (layer(h, p), None), h, layers)
        for index in range(0 if style.scan else LAYERS):
            h = layer(h, {name: values[index] for name, values in layers.items()})
        return self._times("bth,hv->btv", rms_norm(h, params["final"]), params["head"], "tp")

    def loss(self, params, tokens):
        return jnp.sin(self(params, tokens)).sum()
