"""What tests ask of a compiled program."""

import collections

import jax
import jax.numpy as jnp

import jax_custom_ar as car
from jax_custom_ar._fuse._compiled import collectives
from tests.support.unfused import assert_close

# Without it a small program takes most of its time in LLVM. It changes nothing in the HLO.
QUICKLY = {"xla_backend_optimization_level": 0}
# On a CPU, XLA also merges what a checkpoint is meant to compute twice.
_UNMERGED = {"xla_disable_hlo_passes": "cpu-all-reduce-combiner,cse"}


def compiled(fn, *args, merged=True):
    return jax.jit(fn).lower(*args).compile(QUICKLY | ({} if merged else _UNMERGED))


def exchanges(program):
    """How many collectives of each kind a compiled program has."""
    return collections.Counter(collective.kind for collective in collectives(program.as_text()))


def matmuls(program):
    return program.as_text().count(" dot(")


def both(fn, args, tolerance=2e-5, outside=lambda f: f, merged=False):
    """The collectives without and with `fuse`, once the results are seen to agree."""
    before, after = (compiled(outside(f), *args, merged=merged) for f in (fn, car.fuse(fn)))
    assert_close(after(*args), before(*args), tolerance)
    return exchanges(before), exchanges(after)


def gradient(fn):
    """A loss on all the results of `fn`, and its gradient in all the arguments."""

    def loss(args):
        return sum(jnp.sin(result).sum() for result in jax.tree.leaves(fn(*args)))

    return lambda *args: jax.value_and_grad(loss)(args)
