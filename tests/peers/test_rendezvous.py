"""Processes rendezvous with a deadline, agree on settings, and give handles only to one another."""

import contextlib
import json
import os
import pickle
import socket
import subprocess
import sys

import jax
import pytest

import jax_custom_ar as car
from jax_custom_ar._call import _collective
from jax_custom_ar._peers import _rendezvous, _setup
from jax_custom_ar._peers._rendezvous import Inbox, Rendezvous, StepFailed, send_descriptors
from tests import launch
from tests.support.fake_job import Job, Machine

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="peer memory needs Linux")


@pytest.fixture
def job(monkeypatch):
    return Job(monkeypatch)


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


def file_holding(text, cleanup):
    descriptor = os.memfd_create("handle")
    cleanup.callback(os.close, descriptor)
    os.write(descriptor, text.encode())
    return descriptor


def contents(received):
    return {k: v if isinstance(v, bytes) else os.pread(v, 99, 0) for k, v in received.items()}


def test_an_absent_process_is_named_and_a_second_try_finds_it(job):
    def join(timeout):
        return lambda process: Rendezvous("mesh", range(3), timeout).exchange(process * 10)

    for error in job.run(join(0.05), [0]):
        assert isinstance(error, car.CollectiveError)
        assert "process 1 did not join connect within 0.05 s" in str(error)
    assert not [key for key in job.store.values if "left" not in key]
    assert job.run(join(20), range(3)) == [{0: 0, 1: 10, 2: 20}] * 3


def test_those_who_give_up_in_turn_all_name_the_absent_process(job):
    errors = job.run(lambda p: Rendezvous("mesh", range(4), 0.3 + p / 10).exchange(p), range(3))
    assert all("process 3 did not join" in str(error) for error in errors), errors


@pytest.mark.parametrize("processes", [8, 64, 512])
def test_the_requests_of_a_step_grow_only_as_the_processes_do(job, processes):
    everyone = range(processes)
    answers = job.run(lambda p: Rendezvous("mesh", everyone, 60).exchange(p), everyone)
    assert answers == [{p: p for p in everyone}] * processes
    assert job.store.requests <= 3 * processes


def test_a_process_that_dies_half_way_is_named(job, monkeypatch):
    monkeypatch.setattr(_rendezvous, "_STEP_SECONDS", 0.05)

    def join(process):
        rendezvous = Rendezvous("mesh", range(2), 20 if process else 0.05)
        return [rendezvous.exchange(step) for step in range(2 - process)]

    job.store.values["jax_custom_ar/mesh/0/0/1"] = "0"
    assert "process 1 did not join connect" in str(job.run(join, [0, 1])[0])


def test_a_short_timeout_leaves_time_for_a_slow_step(job, monkeypatch):
    waits = []
    monkeypatch.setattr(job.store, "blocking_key_value_get", lambda _, ms: waits.append(ms) or "0")

    def join(process):
        rendezvous = Rendezvous("mesh", range(2), 1)
        return rendezvous.exchange(0), rendezvous.exchange(0)

    job.run(join, [0])
    assert waits[0] <= 1000 and waits[1] > 1000 * _setup._PROOF_SECONDS


def test_a_later_rendezvous_reads_nothing_of_an_earlier_one(job):
    def join_often(process):
        return [Rendezvous("mesh", range(2), 20).exchange(i) for i in range(20)]

    assert job.run(join_often, range(2)) == [[{0: i, 1: i} for i in range(20)]] * 2


def test_a_step_that_fails_in_one_process_fails_in_all(job):
    def step(process):
        if process == 1:
            raise OSError("no memory")

    errors = job.run(lambda p: Rendezvous("mesh", range(3), 20).together(lambda: step(p)), range(3))
    assert {(type(e), str(e)) for e in errors} == {(StepFailed, "in process 1, no memory")}


def test_a_pickle_is_refused(job):
    job.store.values["jax_custom_ar/mesh/0/0/1"] = pickle.dumps({"a": 1}, 0).decode()
    (error,) = job.run(lambda _: Rendezvous("mesh", range(2), 20).exchange({}), [0])
    assert isinstance(error, car.CollectiveError) and "other than JSON" in str(error)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("workspace_bytes", 8 << 20),
        ("multiprocessors", 16),
        ("multicast", False),
        ("topology", car.Topology(4, "pcie")),
    ],
)
def test_other_settings_are_refused_by_name(monkeypatch, name, value):
    machine = Machine(monkeypatch, 2)
    with machine.connected(settings=lambda process: {name: value} if process else {}) as errors:
        for error in errors:
            assert isinstance(error, car.CollectiveError) and str(error).startswith(f"{name} is ")
            assert f"in process 0, but {value!r} in process 1" in str(error)
    assert not machine.cuda.memories


@pytest.mark.parametrize(
    ("module", "function", "values", "name"),
    [
        (_setup, "version", ("0.1.0", "0.2.0"), "the library version"),
        (_collective, "default_strategy", ("auto", "two_shot"), "JAX_CUSTOM_AR_STRATEGY"),
    ],
    ids=["version", "strategy"],
)
def test_another_version_or_environment_is_refused(monkeypatch, module, function, values, name):
    machine = Machine(monkeypatch, 2)
    monkeypatch.setattr(module, function, lambda: values[jax.process_index()])
    with machine.connected() as errors:
        for error in errors:
            assert f"{name} is {values[0]} in process 0, but {values[1]} in process 1" in str(error)


def test_each_process_gets_only_what_was_offered_to_it(job):
    def share(process):
        with contextlib.ExitStack() as cleanup:
            offer = {"file": file_holding(f"from {process}", cleanup), "fabric": bytes([process])}
            rendezvous = Rendezvous("mesh", range(3), 20)
            return contents(rendezvous.share({(process + 1) % 3: offer}, cleanup))

    want = [{"file": b"from %d" % sender, "fabric": bytes([sender])} for sender in (2, 0, 1)]
    assert job.run(share, range(3)) == want


def test_an_inbox_sends_nothing_and_ignores_those_without_its_secret(cleanup):
    inbox = Inbox(cleanup)
    address = inbox.listen()
    idle = cleanup.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
    idle.connect(f"\0{address['name']}")
    send_descriptors(address, {"0": file_holding("right", cleanup)}, 5)
    send_descriptors(address | {"secret": "0" * 32}, {"0": file_holding("wrong", cleanup)}, 5)
    assert contents(inbox.drain()) == {"0": b"right"}
    assert socket.recv_fds(idle, 99, 9)[:2] == (b"", [])


def test_handles_neither_go_to_nor_come_from_another_user(cleanup, monkeypatch):
    inbox, handles = Inbox(cleanup), {"0": file_holding("handle", cleanup)}
    address, me = inbox.listen(), os.geteuid()
    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: me + 1)
        with pytest.raises(PermissionError, match="another user"):
            send_descriptors(address, handles, 5)
    assert inbox.drain() == {}
    send_descriptors(address, handles, 5)
    monkeypatch.setattr(os, "geteuid", lambda: me + 1)
    assert inbox.drain() == {}


def test_a_crash_leaves_no_socket_or_file(tmp_path, cleanup):
    program = """
import contextlib, json, os, signal
from jax_custom_ar._peers._rendezvous import Inbox
inbox = Inbox(contextlib.ExitStack())
print(json.dumps(inbox.listen()), flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""
    variables = os.environ | {"TMPDIR": str(tmp_path), "PYTHONPATH": str(launch.ROOT)}
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=variables, capture_output=True
    )
    address = json.loads(done.stdout)
    assert not list(tmp_path.iterdir())
    with pytest.raises(OSError, match=r"out of reach .*Connection refused"):
        send_descriptors(address, {"0": file_holding("handle", cleanup)}, 5)
