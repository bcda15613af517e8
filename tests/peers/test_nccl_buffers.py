"""The `xla` strategy under the flags that docs/strategies.md gives for NCCL's buffers."""

import numpy as np
import pytest

import jax_custom_ar as car
from tests.support import oracle
from tests.support.cases import Case
from tests.support.ways import AXIS

FLAGS = {
    "xla_gpu_enable_nccl_user_buffers": True,
    "xla_gpu_experimental_enable_nccl_symmetric_buffers": True,
}


@pytest.mark.needs(kernels="cuda", ranks="processes", world=2)
def test_xla_runs_on_symmetric_and_user_buffers(ranks):
    group, (x, operands) = ranks(2), Case("xla", 2, shape=(64, 4096)).inputs()
    residual, weight = operands["residual"], operands["weight"]

    def fn(x, residual, weight):
        return car.all_reduce_rms_norm(x, AXIS, residual=residual, weight=weight, strategy="xla")

    arguments = group.put([x], [residual, weight])
    compiled = group.jit(fn, compiler_options=FLAGS).lower(*arguments).compile()
    assert "all-reduce" in compiled.as_text()
    assert 'custom_call_target="jax_custom_ar"' in compiled.as_text()

    # The second run finds the buffers registered. Two ranks' sum is the same in either order.
    for parts in (x, np.negative(x)):
        out = group.agreed(group.fetch(compiled(*group.put([parts], [residual, weight]))))
        total = oracle.ordered_sum(parts).astype(x.dtype)
        oracle.check_residual(out.residual, total, residual=residual)
        oracle.check_norm(out.norm, out.residual, weight, x.dtype)
