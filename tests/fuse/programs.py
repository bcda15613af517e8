"""What tests ask of a compiled program."""

import collections

import jax

from jax_custom_ar._fuse._compiled import collectives

# Without it a small program takes most of its time in LLVM. It changes nothing in the HLO.
QUICKLY = {"xla_backend_optimization_level": 0}
# On a CPU, XLA also merges what a checkpoint is meant to compute twice.
_UNMERGED = {"xla_disable_hlo_passes": "cpu-all-reduce-combiner,cse"}


def compiled(fn, *args, merged=True):
    return jax.jit(fn).lower(*args).compile(QUICKLY | ({} if merged else _UNMERGED))


def exchanges(program):
    """How many collectives of each kind a compiled program has."""
    return collections.Counter(collective.kind for collective in collectives(program.as_text()))


def products(program):
    return program.as_text().count(" dot(")
