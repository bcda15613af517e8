"""Signals that arrive during a compile, or after one, reach the program's own handlers."""

import os
import signal
import threading
import time

import pytest

from jax_custom_ar._base import _nvrtc
from tests import scenarios

# It takes about a second to parse.
SOURCE = "".join(f"inline int f{i}(int a) {{ return a + {i}; }}\n" for i in range(40_000))


def main():
    heard, logs = [], []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: heard.append(number))
    options = _nvrtc.options(90)
    compiling = threading.Thread(target=lambda: logs.append(_nvrtc.run(SOURCE, {}, options)))
    compiling.start()
    sent = []
    while compiling.is_alive():
        sent.append((signal.SIGINT, signal.SIGTERM)[len(sent) % 2])
        os.kill(os.getpid(), sent[-1])
        time.sleep(0.02)
    assert logs and len(sent) > 2 and heard == sent

    signal.signal(signal.SIGINT, signal.default_int_handler)
    _nvrtc.run("", {}, options)
    threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        threading.Event().wait()
    scenarios.passed()


if __name__ == "__main__":
    main()
