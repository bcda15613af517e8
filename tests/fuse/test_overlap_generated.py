"""Random programs are cut into parts and laid out by device, and give what they gave.

Plain JAX stands in for the custom calls, so that float32 programs of any size go through the pass.
"""

import collections
import contextlib

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.interpreters import ad

from jax_custom_ar._call._row_call import RowCall
from jax_custom_ar._fuse import overlap
from jax_custom_ar._rules import _aside, _primitives, _products, _row_call
from jax_custom_ar._rules._transposes import retype
from tests.fuse import test_tangled, test_transformed
from tests.fuse.decoder import take_any_way
from tests.fuse.programs import compiled
from tests.fuse.test_generated import SEEDS, Generated
from tests.support.unfused import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::jax_custom_ar.NothingFusedWarning")


def bound(call, arrays):
    bind = _row_call.bind if isinstance(call, RowCall) else _primitives.bind
    return bind(call, dict(zip(call.operands, arrays, strict=True)))


def taken(array, window):
    return array.ravel()[window.first :][: window.length] if window else array


@pytest.fixture
def used(monkeypatch):
    """Counts the stand-ins' calls."""
    counts = collections.Counter()

    def fork(step, plan, placing, *args):
        counts["starts"] += 1
        counts["starts with windows"] += bool(placing.results)
        given = *_aside.call_of(step), _aside.results_of(step, placing), placing
        *results, ticket = locally(*given, *args)
        read = [args[place] for place in _aside.only_read(step, placing)]
        *scratch, partition = _aside.buffers_of(step, placing, [*map(jax.typeof, args)])
        scratch = map(ad.zeros_like_aval, scratch[len(results) : len(scratch) - len(read)])
        return [*results, *scratch, *read, ad.zeros_like_aval(partition), ticket]

    def join(step, plan, *given):
        return [*given[: len(step.outputs)], given[-1]]

    def multiply(numbers, windows, like, left, right, ticket):
        def matrix(place, array, side, *sizes):
            array = taken(array, windows.get(place))
            return (
                array.reshape(sizes[::-1]).T
                if numbers[f"{side}_transposed"]
                else array.reshape(sizes)
            )

        left = matrix(0, left, "left", numbers["rows"], numbers["depth"])
        right = matrix(1, right, "right", numbers["depth"], numbers["columns"])
        product = jnp.matmul(left, right, precision="highest", preferred_element_type=like.dtype)
        return [retype(product.reshape(like.shape), like), ticket]

    def locally(call, operands, results, placing, *args):
        pairs = zip(operands.items(), args, strict=False)
        arrays = [taken(a, placing.operands.get(n)).reshape(t.shape) for (n, t), a in pairs]
        found, likes = bound(call, arrays), dict(zip(call.results, results, strict=True))
        earlier = dict(zip(placing.rests, args[len(operands) :], strict=False))
        for name, window in placing.results.items():
            counts["windows"] += 1
            like = likes[name]
            whole = earlier.get(name, jnp.nan + ad.zeros_like_aval(like)).ravel()
            own = retype(found[name].ravel(), like)
            found[name] = lax.dynamic_update_slice(whole, own, [window.first]).reshape(like.shape)
        return [*(retype(found[name], like) for name, like in likes.items()), args[-1]]

    for stand_in in (fork, join, multiply, locally):
        monkeypatch.setattr(_aside, stand_in.__name__, stand_in)
    monkeypatch.setattr(_products, "_DTYPES", (*_products._DTYPES, jnp.float32))
    monkeypatch.setattr(overlap, "_may_overlap", lambda target: target.at_hand)
    monkeypatch.setenv("JAX_CUSTOM_AR_OVERLAP", "1")
    take_any_way(monkeypatch)
    return counts


@contextlib.contextmanager
def generated(seed):
    program = Generated(seed)
    with jax.set_mesh(None if program.ranks == "vmap" else program.mesh):
        yield program, program.arguments()


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_a_generated_program(used, seed):
    with generated(seed) as (own, args):
        want, got = (compiled(own.program(f), *args)(*args) for f in (lambda f: f, own.fuse))
    assert_close(got, want, 2e-4)


@pytest.mark.parametrize("seed", SEEDS[::4])
def test_a_tangled_program(used, seed):
    test_tangled.test_a_tangled_program_gives_what_it_gave(seed)


# With x64, and with an operand that a callback leaves on one device.
@pytest.mark.parametrize("seed", sorted({*SEEDS[::4], 64, 248}))
def test_a_transformed_program(used, seed):
    test_transformed.test_a_transformed_model_means_what_it_meant(seed)


def test_the_draws_are_hidden_on_every_kind_of_axis(used):
    hidden = set()
    for seed in range(20):
        before = used["starts"]
        with generated(seed) as (own, args):
            compiled(own.program(own.fuse), *args)
        hidden |= {own.ranks} if used["starts"] > before else set()
    assert hidden >= {"shard_map", "auto", "explicit"}
    assert used["windows"] > used["starts with windows"] > 0
