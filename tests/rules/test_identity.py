"""The keys of placeholders tell apart all that differs, and nothing else."""

import dataclasses

import jax
import jax.numpy as jnp

from jax_custom_ar._base._identity import spelled_out
from jax_custom_ar._call._call import Call
from jax_custom_ar._call._leaves import Leaves
from jax_custom_ar._ir._program import from_jaxpr
from jax_custom_ar._rules._backward import Backward


def key(value):
    return repr(spelled_out(value))


def test_records_that_print_alike_have_their_own_keys():
    calls = [Call(), Call(in_place=False), Leaves(), Backward(), Backward(totals=("bias_total",))]
    assert len({*map(repr, calls)}) == 1
    assert len({*map(key, calls)}) == len(calls)


def test_steps_differ_by_parameters_types_and_constants_and_not_by_trace():
    def steps(factor=2, dtype=jnp.float32, **options):
        x = jnp.ones((4, 4), dtype)
        jaxpr = jax.make_jaxpr(lambda x: jnp.dot(x, x, **options) * factor)(x)
        return key(from_jaxpr(jaxpr).steps)

    assert steps() == steps()
    assert len({steps(), steps(3), steps(dtype=jnp.bfloat16), steps(precision="highest")}) == 4


def test_only_a_marked_field_is_left_out():
    @dataclasses.dataclass
    class Record:
        kept: object
        listener: object = dataclasses.field(repr=False)

    assert key(Record({"a": 1}, object())) == key(Record({"a": 1}, object()))
    assert key(Record({"a": 1}, None)) != key(Record({"a": 2}, None))
