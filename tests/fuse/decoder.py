"""A bfloat16 decoder with attention, in the forms that decide how its exchanges can be hidden."""

import dataclasses
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_custom_ar._planner._overlap import Aside
from tests.support.unfused import BF16, F32, normal, rms_norm


@dataclasses.dataclass(frozen=True)
class Decoder:
    """Attributes:
    axes: "manual" is one `shard_map` around it all.
    sequence: whether "tp" splits the sequence between blocks.
    fsdp: whether "dp" splits the weights.
    transposed: whether weights are stored as `[out, in]`.
    """

    axes: str = "manual"
    shape: tuple[int, int] = (1, 2)
    batch: int = 1
    sequence: bool = False
    fsdp: bool = False
    scan: bool = False
    checkpoint: bool = False
    transposed: bool = False
    trains: bool = False
    length: int = 16
    hidden: int = 256
    features: int = 64
    layers: int = 2
    devices: tuple = dataclasses.field(default=(), repr=False)

    def __str__(self):
        fields = (f for f in dataclasses.fields(self)[1:] if getattr(self, f.name) != f.default)
        changed = ((f.name, getattr(self, f.name)) for f in fields)
        words = (k if v is True else f"{k}{v}".replace(" ", "") for k, v in changed)
        return "-".join([self.axes, *words])

    @property
    def mesh(self):
        kind = AxisType.Explicit if self.axes == "explicit" else AxisType.Auto
        devices = [*(self.devices or jax.devices())][: np.prod(self.shape)]
        return jax.sharding.Mesh(np.reshape(devices, self.shape), ("dp", "tp"), (kind,) * 2)

    @property
    def _stream(self):
        return P("dp", "tp" if self.sequence else None)

    def _specs(self):
        stored = "dp" if self.fsdp else None
        first, second = ((stored, "tp"), ("tp", stored))[:: -1 if self.transposed else 1]
        layer = {"qkv": first, "out": second, "up": first, "down": second, "gains": ()}
        if self.scan:
            return {name: P(None, *spec) for name, spec in layer.items()}, self._stream
        return [{name: P(*spec) for name, spec in layer.items()}] * self.layers, self._stream

    def types(self):
        first = (self.hidden, self.features)[:: -1 if self.transposed else 1]
        layer = {"qkv": first, "out": first[::-1], "up": first, "down": first[::-1]}
        layer["gains"] = (2, self.hidden)
        stacked = {name: (self.layers, *shape) for name, shape in layer.items()}
        rows = self.batch * self.shape[0], self.length, self.hidden
        shapes = stacked if self.scan else [layer] * self.layers, rows

        def typed(spec, shape):
            return jax.ShapeDtypeStruct(shape, BF16, sharding=NamedSharding(self.mesh, spec))

        return jax.tree.map(typed, self._specs(), shapes)

    def arguments(self):
        types, tree = jax.tree.flatten(self.types())

        def drawn(seed, like):
            values = normal(seed, *like.shape)
            values = values if like is types[-1] else values / 12 + (like.shape[-2] == 2)
            return jax.make_array_from_callback(
                like.shape, like.sharding, values.astype(BF16).__getitem__
            )

        return tree.unflatten([drawn(*each) for each in enumerate(types)])

    def _times(self, x, w, spec):
        formula = "btk,nk->btn" if self.transposed else "btk,kn->btn"
        if self.axes == "explicit":
            return jnp.einsum(formula, x, w, out_sharding=NamedSharding(self.mesh, spec))
        y = jnp.einsum(formula, x, w)
        return (
            y
            if self.axes == "manual"
            else lax.with_sharding_constraint(y, NamedSharding(self.mesh, spec))
        )

    def _block(self, x, gain, first, between, second):
        y = rms_norm(x, gain)
        if self.axes == "manual" and self.sequence:
            y = lax.all_gather(y, "tp", axis=1, tiled=True)
        y = self._times(between(self._times(y, first, P("dp", None, "tp"))), second, self._stream)
        if self.axes == "manual" and self.sequence:
            return x + lax.psum_scatter(y, "tp", scatter_dimension=1, tiled=True)
        return x + (lax.psum(y, "tp") if self.axes == "manual" else y)

    def _layer(self, x, w):
        def attend(heads):
            heads = heads.reshape(*heads.shape[:2], -1, 8)
            weights = jax.nn.softmax(jnp.einsum("btnd,bsnd->bnts", heads, heads) / 8)
            return jnp.einsum("bnts,bsnd->btnd", weights, heads).reshape(*heads.shape[:2], -1)

        x = self._block(x, w["gains"][0], w["qkv"], attend, w["out"])
        return self._block(x, w["gains"][1], w["up"], jax.nn.silu, w["down"]), None

    def _forward(self, weights, x):
        layer = jax.checkpoint(self._layer) if self.checkpoint else self._layer
        if self.scan:
            return rms_norm(lax.scan(layer, x, weights)[0])
        for w in weights:
            x, _ = layer(x, w)
        return rms_norm(x)

    def forward(self, weights, x):
        if self.axes != "manual":
            return self._forward(weights, x)
        specs = {"in_specs": self._specs(), "out_specs": self._stream}
        return jax.shard_map(self._forward, mesh=self.mesh, **specs)(weights, x)

    def step(self, wrap, outside=False):
        """What it runs, with `wrap` around the model or around its gradient."""

        def loss(weights, x):
            return jnp.sin(self.forward(weights, x).astype(F32)).sum()

        if not self.trains:
            return wrap(lambda *args: self.forward(*args))
        return jax.grad(wrap(loss), (0, 1)) if outside else wrap(jax.grad(loss, (0, 1)))


def take_any_way(monkeypatch):
    """Exchanges run aside in ways that are drawn, since small ones would all take the same."""
    draws = random.Random(0)
    monkeypatch.setattr(Aside, "best", lambda own, _: draws.choice([own.usual, *own.others]))
