import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from jax_custom_ar._planner._topology import Topology
from jax_custom_ar._planner._tuning import Tuning

# Made-up timings, as version 1 writes them. Every later release must still read this file.
SAMPLE = Path(__file__).parents[1] / "data" / "tuning_v1.json"
CARD = "Example GPU"


def table(world=2, us=4.0):
    return Tuning.from_measurements(CARD, world, "nvlink", {"one_shot": {1000: us, 3000: 10.0}})


def test_version_1_sample():
    tuning = Tuning.load(SAMPLE)
    assert [group.kind for group in tuning.groups] == [(CARD, 4, "pcie"), (CARD, 8, "nvswitch")]
    assert tuning.find(CARD, 4, "pcie").time_us("two_shot", 2**20) == 80
    assert tuning.find(CARD, 8, "nvswitch").time_us("one_shot", 8192) == 3.5


@pytest.mark.parametrize(("nbytes", "us"), [(0, 4), (1000, 4), (1500, 5.5), (3000, 10), (6000, 20)])
def test_interpolation(nbytes, us):
    assert table().groups[0].time_us("one_shot", nbytes) == us


def test_round_trip(tmp_path):
    path = tmp_path / "new" / "table.json"
    measured = Tuning.from_measurements(
        CARD, np.int64(2), "nvlink", {"one_shot": {3000: 10, np.int64(1000): np.float32(4)}}
    )
    measured.save(path)
    assert {Tuning.load(path)} == {table()}
    assert Tuning.load(path).digest() == table().digest() != table(us=4.001).digest()


def test_saving_replaces_its_own_group_and_keeps_the_others(tmp_path):
    path = tmp_path / "table.json"
    for tuning in (table(2), table(4), table(2, us=5.0)):
        tuning.save(path)
    assert Tuning.load(path).groups == table(2, us=5.0).groups + table(4).groups


def test_writers_at_the_same_time_keep_every_group(tmp_path):
    path = tmp_path / "table.json"
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda world: table(world).save(path), range(2, 17)))
    assert [group.world for group in Tuning.load(path).groups] == list(range(2, 17))


def test_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "table.json"
    table().save(path)

    def full(descriptor):
        raise OSError("disk full")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="disk full"):
        table(4).save(path)
    assert Tuning.load(path) == table()
    assert list(tmp_path.iterdir()) == [path]


def test_save_spares_a_foreign_file(tmp_path):
    path = tmp_path / "config.json"
    path.write_text('{"hidden_size": 4096}')
    with pytest.raises(ValueError, match=r"config\.json.*another kind of file"):
        table().save(path)
    assert path.read_text() == '{"hidden_size": 4096}'


def test_check_matches():
    tuning = Tuning.load(SAMPLE)
    assert [group.world for group in tuning.check_matches(CARD, 4, "pcie").groups] == [4]
    for kind in (("Other GPU", 4, "pcie"), (CARD, 8, "pcie"), (CARD, 4, "nvlink")):
        with pytest.raises(ValueError, match=r"tuning_v1\.json was measured on 4 x 'Example GPU'"):
            tuning.check_matches(*kind)


def test_topology_takes_only_its_own_table():
    assert Topology(2, "nvlink", card=CARD, tuning=table()).without_peers("broken").tuning is None
    with pytest.raises(ValueError, match="but this group is 4 x"):
        Topology(4, "nvlink", card=CARD, tuning=table())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_file_saved_by_another_editor(tmp_path, encoding):
    document = json.loads(SAMPLE.read_text())
    document["groups"].reverse()
    path = tmp_path / "table.json"
    path.write_text(json.dumps(document, indent=1, sort_keys=True), encoding, newline="\r\n")
    assert Tuning.load(path).digest() == Tuning.load(SAMPLE).digest()


def edited(*changes):
    text = SAMPLE.read_text()
    for old, new in changes:
        text = text.replace(old, new, 1)
    return text.encode()


DAMAGE = {
    "it is empty": b"\n",
    "not valid JSON": SAMPLE.read_bytes()[:200],
    "can't decode": b'{"\xff": 1}',
    "another kind of file": b"[1, 2]",
    "at least one group": b'{"format": "jax_custom_ar.tuning", "version": 1, "groups": []}',
    "has version 2.*upgrade": edited(('"version": 1', '"version": 2')),
    '"version" is True': edited(('"version": 1', '"version": true')),
    r'groups\[0\], "card" is missing': edited(('"card"', '"gpu"')),
    r"groups\[1\], world is '8'": edited(('"world": 8', '"world": "8"')),
    "link is 'usb'": edited(('"pcie"', '"usb"')),
    "exchange is 'ring'": edited(('"psum"', '"ring"')),
    "size '8K'": edited(('"8192"', '"8K"')),
    "key '8192' appears twice": edited(('"1048576"', '"8192"')),
    "size 8192 twice": edited(('"1048576"', '"08192"')),
    "lists 4 x .* twice": edited(('"world": 8', '"world": 4'), ('"nvswitch"', '"pcie"')),
    "must map each exchange": edited(('"fp8_wire": {', '"all_gather": 3, "fp8_wire": {')),
    "two sizes or more": edited(('"fp8_wire": {', '"all_gather": {"8": 1}, "fp8_wire": {')),
    "took nan at 8192": edited(("14.0", "NaN")),
    "took inf at 8192": edited(("14.0", "1e999")),
    "took -1 at 8192": edited(("14.0", "-1")),
    "took None at 8192": edited(("14.0", "null")),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damaged_file(tmp_path, cause):
    path = tmp_path / "broken.json"
    path.write_bytes(DAMAGE[cause])
    with pytest.raises(ValueError, match=rf"broken\.json: .*{cause}"):
        Tuning.load(path)


def test_missing_file(tmp_path):
    with pytest.raises(ValueError, match=r"absent\.json: it cannot be read \(No such file"):
        Tuning.load(tmp_path / "absent.json")
