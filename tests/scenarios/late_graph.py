"""One device instantiates a program's CUDA graph late, and waits for the others' kernels to do so.

The argument is "traced", "exported", or "unguarded": then the devices have no barrier, and the
call times out.
"""

import ctypes
import os
import sys

import jax
from jax.extend.mlir.dialects import stablehlo

import jax_custom_ar as car
from jax_custom_ar._rules import _custom_call
from tests import many_devices, scenarios
from tests.support import routes, ways


def main():
    way = scenarios.begin()
    if sys.argv[3:] == ["unguarded"]:
        _custom_call._partition = lambda *_: stablehlo.partition_id()
    group = ways.Ranks(way, 2, workspace_bytes=2 << 20, timeout=3.5)
    arguments = group.put([routes.holding((1, 2))])
    program = group.jit(lambda x: routes.ONE_SHOT.total(x, 3))
    if sys.argv[3:] == ["exported"]:
        program = jax.export.export(program, disabled_checks=car.EXPORT_CHECKS)(*arguments).call
    program = jax.jit(program, compiler_options=routes.RECORD_EVERYTHING)
    program = program.lower(*arguments).compile()
    # On real devices the driver waits, or does not, by itself.
    fixture = many_devices.VARIABLE in os.environ and ctypes.CDLL("libcuda.so.1")
    if fixture:
        ctypes.c_int.in_dll(fixture, "many_devices_late").value = 1
    for _ in range(3):
        with group.kernels_ran():
            routes.assert_all(group.fetch(program(*arguments)), 3)
    assert routes.workspace(group).native.recorded_calls, "XLA recorded no graph"
    if fixture:
        assert ctypes.c_int.in_dll(fixture, "many_devices_delays").value, "no device was delayed"
    scenarios.passed()


if __name__ == "__main__":
    main()
