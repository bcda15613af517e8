"""The kinds of contender beside `Chain`: whole programs, work on the host, and stated times."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_custom_ar._measure import chains, clocks
from jax_custom_ar._measure.ranks import Ranks
from jax_custom_ar._measure.timing import Runner
from jax_custom_ar._measure.workloads import WrongResult, relative_error


@dataclasses.dataclass(frozen=True)
class Program:
    """A jitted function that lasts far longer than the host takes to queue it.

    Attributes:
      step: from a state and `inputs` to the next state. Results land in the last run's buffers,
        so no CUDA graph is recorded again.
      units: how many of the things whose time is wanted one run does.
      like: what its first run must show: an earlier contender's name, an array, or None if it is
        the one that the others are held to.
      state: makes the first state. By default that is zeros, on one device.
      shown: the array of a state that is compared, on this process's first device.
      inspect: gets the compiled program's text, and raises if that is not the one meant.
    """

    step: Callable[[Any, Any], Any]
    inputs: Any
    units: float
    like: str | np.ndarray | None
    state: Callable[[], Any] | None = None
    shown: Callable[[Any], Any] = lambda state: jax.tree.leaves(state)[0]
    tolerance: float = 0.05
    runs: int = 4
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    inspect: Callable[[str], None] = lambda text: None

    @property
    def holds(self) -> Mapping[Hashable, float]:
        return {id(array): array.nbytes for array in jax.tree.leaves(self.inputs)}

    def trace(self, ranks: Ranks, shared: dict[Hashable, object]) -> Runner:
        return _ProgramRunner(self, ranks)


class _ProgramRunner(Runner):
    def __init__(self, program: Program, ranks: Ranks) -> None:
        self._declared = program
        self._watch = clocks.Stopwatch(self._run, ranks, program.runs, program.units, True)
        state = self._first_state()
        kept: Any = jax.tree.map(lambda a: a.sharding, state) if program.state else None
        step = jax.jit(program.step, donate_argnums=0, keep_unused=True, out_shardings=kept)
        self._lowered = step.lower(state, program.inputs)

    def _first_state(self) -> Any:
        program = self._declared
        if program.state:
            return program.state()
        types = jax.eval_shape(program.step, None, program.inputs)
        return jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), types)

    def compile(self) -> None:
        self._program = self._lowered.compile(dict(self._declared.options))
        text = self._program.as_text() or ""
        self.exchange = chains.exchange_in(text)
        self._declared.inspect(text)

    def start(self, earlier: Mapping[str, Runner]) -> float:
        program, self._state = self._declared, self._first_state()
        self.shown = np.array(program.shown(self._run(True, 1)).addressable_data(0), np.float32)
        jax.block_until_ready(self._run(True, 2))  # The first runs record the CUDA graphs.
        wanted = self.shown if program.like is None else program.like
        if isinstance(wanted, str):
            if not isinstance(reference := earlier.get(wanted), _ProgramRunner):
                raise WrongResult(f"there is no result of {wanted} to hold it to")
            wanted = reference.shown
        error = relative_error(self.shown, np.broadcast_to(wanted, self.shown.shape))
        if not error <= program.tolerance:
            raise WrongResult(f"its result is off by {error:.2g}")
        return error

    def _run(self, long: bool, times: int) -> Any:
        """There is no short program, so a launch counts."""
        for _ in range(times * long):
            self._state = self._program(self._state, self._declared.inputs)
        return self._state

    def sample(self) -> Mapping[str, float]:
        return self._watch.sample()


class Ready(Runner):
    """A contender that has nothing to trace, and nothing on the device."""

    @property
    def holds(self) -> Mapping[Hashable, float]:
        return {}

    def trace(self, ranks: Ranks, shared: dict[Hashable, object]) -> Runner:
        return self


class Action(Ready):
    """Work on the host."""

    def __init__(self, action: Callable[[], object], units: float = 1) -> None:
        self._watch = clocks.Stopwatch(lambda long, _: long and action(), Ranks(1), 1, units, True)

    def sample(self) -> Mapping[str, float]:
        return self._watch.sample()


@dataclasses.dataclass
class Stated(Ready):
    """A time that is not measured here. `source` is "published", "projected" or "calculated"."""

    us: float
    source: str

    def sample(self) -> Mapping[str, float]:
        return {self.source: self.us}
