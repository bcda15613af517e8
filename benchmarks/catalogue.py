"""Every benchmark, by name."""

from benchmarks import calls, collectives, compiling, estimates, kernels, layers, steps

BENCHMARKS = {
    name: benchmark
    for module in (steps, kernels, calls, collectives, layers, compiling, estimates)
    for name, benchmark in module.BENCHMARKS.items()
}
