"""The commands on the kernels compiled for the host, in one process and in two."""

import re
import sys

import pytest

import jax_custom_ar as car
from tests import emulator, launch

# Times on a busy CPU are noise, so each process reports the size plus its own index instead.
PROGRAM = """
import os, sys
import jax
from tests import emulator, launch
if launch.PROCESS_VARIABLE in os.environ:
    launch.join()
emulator.install()
from jax_custom_ar._cli import main
from jax_custom_ar._measure import chains
real, me = chains.Chains.sample, jax.process_index()
chains.Chains.sample = lambda runner: {
    clock: runner.contender.work.nbytes + me for clock in real(runner)
}
sys.exit(main.main([word.format(me=me) for word in sys.argv[1:]]))
"""
TUNE = "tune --rows 1 2 --columns 64 --rounds 1 --output"


@pytest.fixture(scope="module")
def command():
    emulator.build()

    def run(line, processes=0, source=PROGRAM):
        program = [sys.executable, "-c", source, *line.split()]
        variables = {"JAX_PLATFORMS": "cpu", "JAX_CUSTOM_AR_TIMEOUT": "60"}
        return launch.launch(program, processes=processes, timeout=300, variables=variables)

    return run


def test_doctor_runs_a_kernel_for_every_strategy(command):
    (done,) = command("doctor --world 2")
    assert done.returncode == 0, done.stdout
    assert len(re.findall(r"^\w+ +yes +passed", done.stdout, re.M)) == 8
    assert "rank 1: Emulated GPU" in done.stdout


def test_tune_leaves_every_process_the_slowest_one_s_table(command, tmp_path):
    exchanges = ["multicast_one_shot", "multicast_two_shot", "psum"]
    done = command(f"{TUNE} {tmp_path}/{{me}}.json --exchanges {' '.join(exchanges)}", processes=2)
    assert [d.returncode for d in done] == [0, 0], launch.transcript(done)
    first, second = (car.Tuning.load(tmp_path / f"{me}.json") for me in (0, 1))
    assert first == second
    ladders = dict(first.find("Emulated GPU", 2, "shared_gpu").ladders)
    assert list(ladders) == exchanges
    assert ladders["multicast_two_shot"] == ((128, 129), (256, 257))


def test_tune_names_the_cause_of_a_negative_time(command, tmp_path):
    line = f"{TUNE} {tmp_path}/table.json --world 2 --exchanges one_shot"
    (done,) = command(line, source=PROGRAM.replace("+ me for", "- 999 for"))
    assert done.returncode == 1 and "other work disturbed the GPUs" in done.stdout, done.stdout
    assert not list(tmp_path.iterdir())


def test_tune_stops_everywhere_if_one_process_has_a_foreign_file(command, tmp_path):
    (tmp_path / "1.json").write_text("{}")
    done = command(f"{TUNE} {tmp_path}/{{me}}.json", processes=2)
    for process in done:
        assert process.returncode == 2, launch.transcript(done)
        assert "in process 1, cannot use the tuning table" in process.stdout
    assert [path.read_text() for path in tmp_path.iterdir()] == ["{}"]
