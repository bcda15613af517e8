"""Every benchmark, by name."""

from benchmarks import (
    calls,
    collectives,
    compiling,
    estimates,
    kernels,
    layers,
    row_programs,
    steps,
)

BENCHMARKS = {
    name: benchmark
    for module in (steps, kernels, calls, row_programs, collectives, layers, compiling, estimates)
    for name, benchmark in module.BENCHMARKS.items()
}
