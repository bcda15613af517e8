"""Shows, without a GPU, that this jaxlib accepts the installed module's handlers and calls them."""

import os
import re

os.environ |= {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}

import jax
import jax.numpy as jnp

import jax_custom_ar as car
from jax_custom_ar._base import _native
from jax_custom_ar._rules import _lowering

assert _native.module is not None, _native.missing
jax.devices()
_native.register(_native.module, "cpu")
_lowering.register("cpu")
try:
    car.rms_norm(jnp.ones((2, 64)), quant=car.FP8(1.0)).quant.block_until_ready()
except (RuntimeError, ValueError) as error:
    # The handler has read the attributes and checked the buffers by the time it asks for a GPU.
    assert re.search("jax_custom_ar: (there is no NVIDIA driver|.*GPU failed)", str(error)), error
else:
    raise AssertionError("the call did not reach the CUDA handler")
