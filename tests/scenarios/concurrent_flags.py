"""XLA_FLAGS names a file that asks for concurrent scheduling, and is later unset."""

import os
import sys

import jax
import pytest

from tests import scenarios
from tests.support import routes, ways


def main():
    os.environ["XLA_FLAGS"] = sys.argv[3]
    group = ways.Ranks(scenarios.begin(), 2, workspace_bytes=2 << 20)
    del os.environ["XLA_FLAGS"]
    with pytest.raises(
        jax.errors.JaxRuntimeError, match=r"XLA_FLAGS sets \w+=CONCURRENT, which lets two"
    ):
        group.run(lambda x: routes.ONE_SHOT.total(x, 3), [routes.holding((1, 2))])
    scenarios.passed()


if __name__ == "__main__":
    main()
