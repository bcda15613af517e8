"""Show versions, links and the strategies that can run, and test each one."""

import argparse
import os
import warnings

import jax

import jax_custom_ar as car
from jax_custom_ar._base import _config, _native, _text
from jax_custom_ar._base._nvrtc import CompilerError
from jax_custom_ar._call._collective import default_strategy
from jax_custom_ar._cli import arguments
from jax_custom_ar._measure import machine, sweep
from jax_custom_ar._measure.ranks import Ranks
from jax_custom_ar._measure.workloads import Workload, WrongResult, fused, run_once
from jax_custom_ar._peers import _driver, _setup
from jax_custom_ar._peers._discovery import link_matrix
from jax_custom_ar._planner._exchanges import STRATEGIES
from jax_custom_ar._planner._strategies import Choice, Request, choose

_ROWS, _COLUMNS = 5, 1024
# Long enough for a peer process to compile the self-test.
_TIMEOUT = 60.0
_VARIABLES = (
    default_strategy,
    _config.disabled,
    _config.timeout,
    _config.dependent_launch,
    lambda: (path := _config.tuning_path()) and car.Tuning.load(path),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_world(parser)


def _compiling() -> dict[str, str]:
    if _native.module is None:
        return {"compiler": _native.missing}
    try:
        compiler = str(_native.compiler)
    except CompilerError as error:
        compiler = str(error)
    found = {"compiler": compiler, "cache": str(_native.compiler.cache or "off")}
    if _driver.is_cuda(device := jax.local_devices()[0]):
        gpu = _driver.get().gpu(device)
        found["precompile"] = (
            f"--architecture {gpu.architecture} --multiprocessors {gpu.multiprocessors}"
        )
    return found


def _installation() -> list[str]:
    """Prints the versions, and returns what is wrong with them."""
    facts = machine.describe()
    for name, value in (facts | _compiling()).items():
        print(f"{name:<14}{value or 'none found'}")
    gpus = [device for device in jax.local_devices() if _driver.is_cuda(device)]
    if facts["driver"] and not gpus and not jax.config.values["jax_platforms"]:
        return ["there is an NVIDIA driver, but JAX sees no GPU; install jax_custom_ar[cuda13]"]
    return list(filter(None, dict.fromkeys(map(_setup.why_no_kernels, gpus))))


def _environment() -> list[str]:
    for name in sorted(os.environ):
        if name.startswith("JAX_CUSTOM_AR_") or name == "XLA_FLAGS":
            print(f"{name}={os.environ[name]}")
    problems = []
    for read in _VARIABLES:
        try:
            read()
        except ValueError as error:
            problems.append(str(error))
    return problems


def _self_test(
    ranks: Ranks, connection: car.Connection, strategy: str, plan: Choice | None
) -> None:
    work = Workload("fp8", ranks.world, _ROWS, _COLUMNS, keep_norm=True)
    before = connection.epochs()
    results = run_once(ranks, work, fused(work, strategy))
    connection.check()
    work.check(results, 1, lossy="fp8_wire" in (strategy, plan and plan.exchange.strategy))
    exchanges = plan is not None and plan.exchange.ours
    if exchanges and connection.epochs() == before:
        raise WrongResult("the result is right, but no kernel of ours ran")


def _strategies(ranks: Ranks, connection: car.Connection) -> list[str]:
    lines, problems = [], []
    for strategy in STRATEGIES:
        plan, verdict = None, "passed"
        if connection.gpus:
            vmap = ranks.mesh is None
            request = Request(strategy, default_strategy(), vmap, rows=_ROWS, columns=_COLUMNS)
            plan = choose(connection.topology, request)
        if plan and plan.fallback:
            verdict = "-"
        elif strategy == "xla" and not ranks.has_psum(connection):
            lines.append([strategy, "no", "-", sweep.NO_PSUM])
            continue
        else:
            try:
                _self_test(ranks, connection, strategy, plan)
            except (WrongResult, RuntimeError) as error:
                verdict = "FAILED"
                problems.append(f"the self-test of {strategy} failed: {error}")
        state = "plain JAX" if plan is None else "no" if plan.fallback else "yes"
        lines.append([strategy, state, verdict, plan.reason if plan else _why_plain(connection)])
    print(_text.table(["strategy", "available", "self-test", "reason"], lines, left=4))
    return problems


def _why_plain(connection: car.Connection) -> str:
    return "JAX_CUSTOM_AR_DISABLE is set" if _config.disabled() else connection.topology.reason


def _group(ranks: Ranks) -> list[str]:
    timeout = None if os.environ.get("JAX_CUSTOM_AR_TIMEOUT") else _TIMEOUT
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", car.FallbackWarning)
        connection = ranks.connect(timeout=timeout, multicast=True)
    problems = [str(w.message) for w in caught if w.category is car.FallbackWarning]
    with connection:
        print(f"\nRanks: {ranks}\nLink: {connection.topology.link}; {_why_plain(connection)}\n")
        if connection.gpus:
            print(link_matrix(connection.gpus), end="\n\n")
        return problems + _strategies(ranks, connection)


def run(options: argparse.Namespace) -> int:
    ranks = Ranks.choose(options.world)
    problems, bad_variables = _installation(), _environment()
    # A process that stopped here alone would leave the others waiting in `connect`.
    for process, theirs in ranks.rendezvous(_TIMEOUT).exchange(bad_variables).items():
        if process != jax.process_index():
            bad_variables += [f"in process {process}, {problem}" for problem in theirs]
    problems += bad_variables
    if not bad_variables:
        try:
            problems += _group(ranks)
        except (ValueError, RuntimeError) as error:
            problems.append(str(error))
    print("", *(f"PROBLEM: {problem}" for problem in dict.fromkeys(problems)), sep="\n")
    if not problems:
        print("All is well.")
    return int(bool(problems))
