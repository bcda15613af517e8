"""Shows, without a GPU, that the installed NVRTC compiles the installed headers for each family."""

import os

os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_CUSTOM_AR_CACHE": "off"}

import jax
import jax.numpy as jnp

import jax_custom_ar as car
from jax_custom_ar._base import _native
from jax_custom_ar._rules._preview import Card, kernel_sources

step = jax.vmap(lambda x: car.all_reduce_rms_norm(x, "tp", quant=car.NVFP4(1.0)), axis_name="tp")
traced = jax.jit(step).trace(jax.ShapeDtypeStruct((4, 2, 4096), jnp.bfloat16))
text = traced.lower(lowering_platforms=("cuda",)).as_text()
for architecture in (80, 90, 100, 120):
    source = kernel_sources(text, Card(architecture, 100))[0]
    assert _native.compiler.finish(source, architecture).startswith(b"\x7fELF")
print(_native.compiler)
