"""Row programs, with all ranks in one launch on one device."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jax_custom_ar as car
from benchmarks.calls import Contenders, chain
from benchmarks.harness.benchmark import Benchmark, Target, grid
from benchmarks.harness.placing import Site, Vmap
from jax_custom_ar._measure import chains
from jax_custom_ar._measure.ranks import AXIS
from jax_custom_ar._measure.timing import Case
from jax_custom_ar._measure.workloads import (
    EPS,
    Arrays,
    Fetched,
    Step,
    Workload,
    WrongResult,
    fused,
    gaussian,
    relative_error,
)

_IMAGES = 4
_HAND_WRITTEN, _APART = "the hand-written call", "our plain all-reduce and XLA's code"


def _rms(x: Array) -> Array:
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + EPS)).astype(x.dtype)


def _centred(x: Array) -> Array:
    wide = x.astype(jnp.float32)
    return _rms(wide - wide.mean(-1, keepdims=True)).astype(x.dtype)


def _llama(z: Array, g: Array, **_: Array) -> Array:
    return _rms(z) * g


def _gpt(z: Array, g: Array, b: Array, **_: Array) -> Array:
    return _centred(z) * g + b


# Each gives the new residual from the sum `y` and the old one, and then the next matmul's input.
# `g` and `b` are vectors of columns, and `s` and `t` such vectors for each image.
FORMS: dict[str, tuple[Callable[..., Array], Callable[..., Array]]] = {
    "llama": (lambda y, r, **_: r + y, _llama),
    "adaLN-Zero": (
        lambda y, r, s, b, **_: r + s * (y + b),
        lambda z, s, t, **_: _centred(z) * (1 + t) + s,
    ),
    "LayerScale": (lambda y, r, g, b, **_: r + (y + b) * g, _gpt),
    "dropout": (lambda y, r, keep, **_: r + jnp.where(keep, y / 0.9, 0), _llama),
    "drop path": (lambda y, r, b, path, **_: r + (y + b) * path / 0.9, _gpt),
    "padding mask": (lambda y, r, real, **_: jnp.where(real, r + y, 0), _llama),
    "one stream": (lambda y, r, **_: (r[:, :, None] + y[:, :, None])[:, :, 0], _llama),
    "two addends": (lambda y, r, **_: r + y + jnp.tanh(r), _gpt),
}


@dataclasses.dataclass(frozen=True)
class _Form(Workload):
    form: str = ""

    @property
    def _shape(self) -> tuple[int, int, int]:
        images = _IMAGES if self.rows % _IMAGES == 0 else 1
        return images, self.rows // images, self.columns

    def common(self) -> Arrays:
        images, rows, columns = self._shape
        sizes = {"b": (columns,), "s": (images, 1, columns), "t": (images, 1, columns)}
        masks = {"keep": self._shape, "path": (images, 1, 1), "real": (images, rows, 1)}
        found = {name: gaussian(own, self.dtype, ord(name)) for name, own in sizes.items()}
        found |= {name: gaussian(own, "float32", 5) > -1.3 for name, own in masks.items()}
        return super().common() | found

    def ending(self, total: Array, residual: Array, common: Arrays) -> Arrays:
        join, norm = FORMS[self.form]
        operands = common | {"g": common["weight"]}
        z = join(total.reshape(self._shape), residual.reshape(self._shape), **operands)
        return {
            "residual": z.reshape(total.shape),
            "norm": norm(z, **operands).reshape(total.shape),
        }

    def step(self, inside: bool) -> Step:
        def call(own: Arrays, common: Arrays) -> Arrays:
            def then(total: Array) -> Arrays:
                return self.ending(total, own["residual"], common)

            if inside:
                return car.all_reduce(own["x"], AXIS, then=then)
            return then(car.all_reduce(own["x"], AXIS))

        return call

    def checked(self, results: Fetched) -> float:
        """Against the same function in float32, after the short chain's calls."""

        def wide(a: Any) -> Array:
            return jnp.asarray(a if a.dtype == bool else a.astype(np.float32))

        total, common = wide(self.own()["x"]).sum(0), jax.tree.map(wide, self.common())
        wanted = {"residual": wide(self.carried()["residual"][0])}
        for _ in range(chains.SHORT):
            wanted = self.ending(total, wanted["residual"], common)
        parts = (
            (np.asarray(wanted[n]), part) for n, own in results.items() for part in own.values()
        )
        error = max(relative_error(part, want) for want, part in parts)
        if not error <= self.tolerance("norm"):
            raise WrongResult(f"its result is off by {error:.2g}")
        return error


def _has_a_program(text: str) -> None:
    if "row_program" not in text:
        raise WrongResult("its function is not inside the call")


def _contenders(case: Case, site: Site) -> Contenders:
    work = _Form("norm", case.world, case.rows, case.columns, case.dtype, form=case.pattern)
    ours = chain(site, work, work.step(True), check=work.checked, inspect=_has_a_program)
    if case.pattern == "llama":
        plain = Workload("norm", case.world, case.rows, case.columns, case.dtype)
        return {"a row program": ours, _HAND_WRITTEN: chain(site, plain, fused(plain))}
    return {"a row program": ours, _APART: chain(site, work, work.step(False), check=work.checked)}


_SIZES = (2, 8), (1, 16, 128, 4096), (4096, 8192)
BENCHMARKS = {
    "llama_program": Benchmark(
        "Llama's residual and norm as a row program, against the hand-written call.",
        Vmap(),
        grid(["llama"], *_SIZES),
        _contenders,
        (_HAND_WRITTEN,),
        goal=7,
        targets=(Target(_HAND_WRITTEN, 1.05),),
    ),
    "row_programs": Benchmark(
        "What other models put after a sum, against our plain all-reduce and XLA's code.",
        Vmap(),
        grid([name for name in FORMS if name != "llama"], [4], (1, 32, 4096), [4096])
        + grid(("adaLN-Zero", "dropout"), (2, 8), (4, 256), (3072, 8192)),
        _contenders,
        (_APART,),
        goal=7,
        targets=(Target(_APART, 0.8, 1.0),),
        figure="patterns",
    ),
}
