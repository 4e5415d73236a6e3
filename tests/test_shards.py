"""`shard I/N`: every file in exactly one shard, the same on every node."""

import hashlib
import json
import os
import random
from pathlib import Path

import pytest

from stagecache.config import Settings
from stagecache.engine.messages import Order
from stagecache.engine.worker.recording import Recording
from stagecache.engine.worker.sharding import Split
from stagecache.files import RemoteFile
from stagecache.location import parse_location
from stagecache.options import Options
from stagecache.sources.protocol import Page
from tests.lab.archives import tar_bytes
from tests.lab.parts import wait_until
from tests.lab.trees import read_tree, write_tree

CLASSES = {f"{kind}/{n}.bin": os.urandom(100) for kind in "abc" for n in range(30)}


def ask(node, source, **options):
    return node.rest("POST", "/v1/stagings?wait=100", {"source": str(source), **options})[1]


def shards_of(node, source, count, **options):
    stagings = [ask(node, source, shard=f"{i}/{count}", **options) for i in range(count)]
    assert [staging["error"] for staging in stagings] == [None] * count
    return stagings


def trees_of(stagings):
    return [read_tree(staging["path"]) for staging in stagings]


def joined(trees):
    whole = {path: content for tree in trees for path, content in tree.items()}
    assert len(whole) == sum(map(len, trees))
    return whole


def test_shards_are_disjoint_complete_and_mixed(shared_node, tmp_path):
    wanted = CLASSES | {"only/one.bin": b"1", "empty": None}
    source = write_tree(tmp_path, wanted | {"a/x.log": b"log", "logs/y": b"y", ".DS_Store": b"."})
    stagings = shards_of(shared_node, source, 3, exclude=["*.log", "logs/"])
    trees = trees_of(stagings)
    assert joined(trees) == wanted
    assert "empty" in trees[0]
    assert sorted(staging["bytes"] for staging in stagings) == [3000, 3000, 3001]
    assert all({"a", "b", "c"} <= {path[0] for path in tree} for tree in trees)
    assert len({staging["listing"] for staging in stagings} - {None}) == 1
    assert ask(shared_node, source)["listing"] is None


def test_only_its_own_files_are_fetched_and_folder_markers_add_nothing(shared_node, scripted_s3):
    tree = {"big/a": b"a" * 50, "small/b": b"b"}
    source = scripted_s3.put_tree(tree | {"big": None, "small": None}, "d")
    staging = shared_node.stage(source, "--shard", "0/2", env=scripted_s3.env)
    assert read_tree(staging["path"]) == {"big/a": tree["big/a"]}
    assert scripted_s3.front.sent() == 50


def test_a_change_in_another_shard_shows_in_the_listing_alone(shared_node, tmp_path):
    source = write_tree(tmp_path, {"big": b"x" * 50, "small": b"1"})
    before = ask(shared_node, source, shard="0/2")
    assert ask(shared_node, source, shard="0/2")["listing"] == before["listing"]
    (source / "small").write_bytes(b"22")
    after = ask(shared_node, source, shard="0/2")
    assert (after["path"], after["version"]) == (before["path"], before["version"])
    assert after["fetched_files"] == 0
    assert before["listing"] != after["listing"] == ask(shared_node, source, shard="1/2")["listing"]
    assert ask(shared_node, source, shard="0/2", offline=True)["listing"] == after["listing"]


def test_archives_are_dealt_whole(shared_node, tmp_path):
    members = [{f"{n}/{m}": os.urandom(3000) for m in "xy"} for n in range(4)]
    archives = {f"part-000{n}-of-0004.tar": tar_bytes(files) for n, files in enumerate(members)}
    source = write_tree(tmp_path, archives | {"labels.csv": b"a,b"})
    trees = trees_of(shards_of(shared_node, source, 2, extract=True))
    assert joined(trees) == joined([*members, {"labels.csv": b"a,b"}])
    assert all(any(files.keys() <= tree.keys() for tree in trees) for files in members)
    assert [staging["warnings"] for staging in shards_of(shared_node, source, 2)] == [[], []]


def test_a_checksum_list_covers_all_shards(shared_node, tmp_path):
    files = {name: name.encode() for name in ("one", "two", "three")}
    sums = "".join(f"{hashlib.md5(data).hexdigest()}  {name}\n" for name, data in files.items())
    source = write_tree(tmp_path, files | {"MD5SUMS": sums.encode()})
    stagings = shards_of(shared_node, source, 2, checksums="MD5SUMS")
    assert sum(staging["verified"]["user_checksum"] for staging in stagings) == 3
    (source / "two").unlink()
    error = ask(shared_node, source, shard="1/2", checksums="MD5SUMS")["error"]
    assert [detail["path"] for detail in error["details"]] == ["two"]


def test_an_unusable_entry_fails_every_shard_alike(shared_node, tmp_path):
    source = write_tree(tmp_path, {"a": b"a", "b": b"b"})
    (source / "dangling").symlink_to("nowhere")
    for shard in ("0/2", "1/2"):
        assert ask(shared_node, source, shard=shard)["error"]["details"][0]["path"] == "dangling"
    assert joined(trees_of(shards_of(shared_node, source, 2, on_bad="skip"))).keys() == {"a", "b"}


def test_plan_repair_and_mirrors_take_a_shard(shared_node, tmp_path):
    node, source = shared_node, write_tree(tmp_path, {"big": os.urandom(50), "small": b"own"})
    assert node.json("plan", source, "--shard", "1/2")["fetch_bytes"] == 3
    staging = ask(node, source, shard="1/2", hold=0)
    Path(staging["path"], "small").chmod(0o644)
    Path(staging["path"], "small").write_bytes(b"bad")
    report = node.rest("POST", f"/v1/datasets/{staging['dataset']}/verify?repair=true")[1]
    assert read_tree(report["repaired"]) == {"small": b"own"}
    assert ask(node, source, shard="1/2", offline=True)["listing"] == staging["listing"]
    mirror = node.rest("POST", "/v1/mirrors", {"source": str(source), "shard": "0/2", "settle": 0})
    path = wait_until(lambda: node.rest("GET", "/v1/mirrors")[1]["mirrors"][0]["path"])
    assert read_tree(path).keys() == {"big"}
    node.rest("DELETE", f"/v1/mirrors/{mirror[1]['id']}")


def test_a_pack_is_split_as_its_source_is(shared_node, tmp_path):
    source = write_tree(tmp_path / "data", CLASSES)
    shared_node.json("pack", source, tmp_path / "pack")
    of_pack, of_source = (shards_of(shared_node, each, 2) for each in (tmp_path / "pack", source))
    assert trees_of(of_pack) == trees_of(of_source)


def test_each_shard_has_a_lock_file(shared_node, tmp_path):
    source, lock = write_tree(tmp_path / "data", CLASSES), tmp_path / "data.lock"
    for index in range(2):
        staging = shared_node.stage(source, "--shard", f"{index}/2", "--lock", lock)
        assert json.loads(Path(f"{lock}.{index}-of-2").read_text())["version"] == staging["version"]
    assert "another number" in shared_node.fail(source, "--shard", "0/3", "--lock", lock)["message"]
    assert "another number" in shared_node.fail(source, "--lock", lock)["message"]
    shared_node.stage(source, "--lock", whole := tmp_path / "whole.lock")
    assert "another number" in shared_node.fail(source, "--shard=0/2", "--lock", whole)["message"]


def test_shards_of_two_listings_are_not_locked_together(shared_node, tmp_path):
    source, lock = write_tree(tmp_path / "data", CLASSES), tmp_path / "data.lock"
    shared_node.stage(source, "--shard", "0/2", "--lock", lock)
    (source / "late").write_bytes(b"moves other files between the shards")
    assert shared_node.fail(source, "--shard", "1/2", "--lock", lock)["code"] == "version_mismatch"
    assert not Path(f"{lock}.1-of-2").exists()


def test_auto_takes_the_rank_of_the_node(shared_node, tmp_path):
    source = write_tree(tmp_path, CLASSES)
    expected = shards_of(shared_node, source, 3)
    slurm = {"SLURM_NODEID": 2, "SLURM_PROCID": 17, "SLURM_STEP_NUM_NODES": 3, "SLURM_NNODES": 9}
    torchrun = {"GROUP_RANK": 1, "GROUP_WORLD_SIZE": 3, "RANK": 11, "WORLD_SIZE": 24}
    assert shared_node.stage(source, "--shard", "auto", env=slurm)["path"] == expected[2]["path"]
    code = "import stagecache, sys; d = stagecache.stage(sys.argv[1], shard='auto'); "
    printed = shared_node.python(f"{code}print(d, d.listing)", source, env=slurm | torchrun)
    assert printed.split() == [expected[1]["path"], expected[1]["listing"]]
    assert "GROUP_RANK" in shared_node.fail(source, "--shard", "auto")["message"]
    assert "I/N" in ask(shared_node, source, shard="auto")["error"]["hint"]


@pytest.mark.parametrize("shard", ["2/2", "0/0", "-1/2", "1", "a/b", "1/2/3", 1, "٠/٢"])
def test_a_malformed_shard_is_refused(shared_node, tmp_path, shard):
    assert ask(shared_node, tmp_path, shard=shard)["error"]["code"] == "invalid_request"


def test_an_empty_shard_is_an_error_for_all(shared_node, tmp_path):
    source = write_tree(tmp_path, {"a": b"", "b": b""})
    for shard in ("0/3", "2/3"):
        error = ask(shared_node, source, shard=shard)["error"]
        assert (error["code"], "fewer shards" in error["hint"]) == ("source_empty", True)
    assert "filter" in ask(shared_node, source, shard="2/3", include="*.jpg")["error"]["message"]


def split(files, count, page_size=7):
    """The paths of each shard, and the digests of their listings."""
    place = parse_location("/data")
    order = Order(place, Options(), Settings(Path("/")), 1, "", "", "", None, [], [], None)
    recording = Recording()
    for start in range(0, len(files), page_size):
        recording.add(Page(files[start : start + page_size]))
    splits = [Split(order, recording, index, count) for index in range(count)]
    shards = [{file.path for page in each.own_files() for file in page.files} for each in splits]
    return shards, {each.listing for each in splits}


@pytest.mark.parametrize("seed", range(25))
def test_any_listing_is_split_evenly_whatever_its_order(seed):
    rng = random.Random(seed)
    count, scale = rng.randint(1, 9), rng.choice([1, 3, 10**4, 10**13])
    names = (f"{rng.choice(['a', 'é', chr(0xDCFF)])}/{n}" for n in range(rng.randint(count, 200)))
    sizes = {name: rng.randrange(scale) for name in names}
    files = [RemoteFile(name, size, "tag") for name, size in sizes.items()]
    shards, listings = split(files, count)
    assert sorted(path for shard in shards for path in shard) == sorted(sizes)
    loads = [sum(sizes[path] for path in shard) for shard in shards]
    assert all(shards)
    assert max(loads) - min(loads) <= max(sizes.values()) + len(sizes)
    rng.shuffle(files)
    assert split(files, count, rng.randint(1, 50)) == (shards, listings)
    assert len(listings) == 1


def test_the_split_never_changes():
    files = [RemoteFile(name, 9 if name == "h" else 3) for name in "abcdefgh"]
    assert ["".join(sorted(shard)) for shard in split(files, 3)[0]] == ["ch", "bfg", "ade"]
