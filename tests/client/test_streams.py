"""`stagecache.stream()`, for data that fits."""

import gzip
import hashlib
import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

import stagecache
from lab import proxy
from lab.archives import zip_bytes
from lab.parts import wait_until
from lab.samples import half, image, noise
from lab.shared_node import SharedNode
from lab.streams import name_of, numbered, read, status_of
from lab.trees import read_tree, write_tree
from tests.daemon.test_metrics import values


@pytest.fixture
def tree():
    return numbered(40)


@pytest.fixture
def bucket(scripted_s3, shared_node, become):
    become(shared_node, scripted_s3.env)
    return scripted_s3


@pytest.fixture
def held_back(bucket):
    """Call it with a name, whose download then waits until the result is set."""
    go = threading.Event()

    def hold_back(name):
        bucket.front.on(proxy.call(lambda: go.wait(20)), name)
        return go

    yield hold_back
    go.set()


def order_of(tmp_path, tree, **options):
    with stagecache.stream(write_tree(tmp_path / "twin", tree), **options) as data:
        return read(data.epoch(), tree)


def error_of(work):
    with pytest.raises(stagecache.StagecacheError) as raised:
        work()
    return raised.value


def test_it_starts_before_the_end_and_becomes_a_cached_dataset(
    bucket, tree, held_back, shared_node, tmp_path
):
    expected, source = order_of(tmp_path, tree, seed=5), bucket.put_tree(tree)
    last = held_back(expected[-1])
    with stagecache.stream(source, seed=5) as data:
        assert (data.mode, data.names, data.names[-1]) == ("fits", sorted(tree), max(tree))
        epoch = data.epoch()
        early = [*islice(epoch, 39)]
        [shown] = status_of(shared_node)["streams"]
        assert (shown["state"], shown["samples"], shown["consumers"]) == ("streaming", 40, 1)
        assert values(shared_node)["streams streaming"] == 1
        assert source.rstrip("/") in shared_node.run("status").stdout.partition("STREAM")[2]
        last.set()
        assert read([*early, *epoch], tree) == expected
        wait_until(lambda: status_of(shared_node)["streams"][0]["state"] == "cached")
        second = read(data.epoch(1), tree)
        assert second != expected
        assert sorted(second) == sorted(tree)
        assert read(early, tree) == expected[:39]
    assert status_of(shared_node)["streams"] == []
    assert read_tree(shared_node.stage(source, "--offline")["path"]) == tree
    with stagecache.stream(source, seed=5) as again:
        assert read(again.epoch(), tree) == expected
        assert read(again.epoch(0, 1, 3, start=2, step=2), tree) == [*expected, *expected[:2]][7::6]
    assert len(bucket.front.downloads()) == 40


def names_in_a_worker(data, tree, rank, results):
    results.put((rank, read(data.epoch(0, rank, 3), tree)))


def test_it_uses_every_worker_only_once_a_consumer_has_waited(scripted_s3, node, become):
    def hold_back():
        asked.append(None)
        go.wait(30)

    asked, go, tree = [], threading.Event(), numbered(700, size=10)
    become(node, scripted_s3.env | {"STAGECACHE_WORKERS": "2"})
    source = scripted_s3.put_tree(tree)
    scripted_s3.front.on(proxy.call(hold_back))
    with stagecache.stream(source) as data, ThreadPoolExecutor() as pool:
        try:
            wait_until(lambda: len(asked) >= 32)
            time.sleep(1)
            assert len(asked) == 32  # What one worker begins with.
            reading = pool.submit(read, data.epoch(), tree)
            wait_until(lambda: len(asked) == 64)
        finally:
            go.set()
        assert sorted(reading.result()) == sorted(tree)


def test_ranks_and_their_workers_share_one_listing_and_one_fetch(bucket, tree, held_back):
    source, go = bucket.put_tree(tree), held_back(min(tree))
    with stagecache.stream(source) as first:
        listings = len(bucket.front.listings())
        with stagecache.stream(source) as second:
            results = multiprocessing.get_context("fork").Queue()
            fork = multiprocessing.get_context("fork").Process
            (worker := fork(target=names_in_a_worker, args=(first, tree, 0, results))).start()
            copy = pickle.loads(pickle.dumps(first))
            go.set()
            shares = [read(second.epoch(0, 1, 3), tree), read(copy.epoch(0, 2, 3), tree)]
            shares.append(results.get(timeout=20)[1])
            worker.join()
            copy.close()
    assert [len(share) for share in shares] == [14] * 3
    assert {name for share in shares for name in share} == {*tree}
    assert (len(bucket.front.listings()), len(bucket.front.downloads())) == (listings, 40)


def test_a_half_done_stream_leaves_its_files_to_a_staging(bucket, tree, held_back, shared_node):
    source, go = bucket.put_tree(tree), held_back(max(tree))
    with stagecache.stream(source, shuffle=False) as data:
        assert read(islice(data.epoch(), 39), tree) == sorted(tree)[:39]
    assert error_of(data.epoch).message == "The stream has been closed."
    go.set()
    assert shared_node.stage(source)["fetched_files"] == 1


@pytest.mark.parametrize("window", [None, "300kB"])
def test_bad_files_are_padded_over_alike_from_the_source_and_from_the_cache(bucket, window):
    tree = numbered(60) | {"0/cut.jpg": half(image()), "1/other.bin": b"x", "2/closed.bin": b"y"}
    sums = {name: hashlib.md5(body).hexdigest() for name, body in tree.items()}
    sums["1/other.bin"] = "0" * 32
    listed = "".join(f"{digest}  {name}\n" for name, digest in sums.items())
    source = bucket.put_tree(tree | {"MD5SUMS": listed.encode()})
    bucket.front.on(proxy.s3_error(403, "AccessDenied"), "2/closed.bin")
    options = {"on_bad": "skip", "checksums": "MD5SUMS", "exclude": "MD5SUMS"}
    with stagecache.stream(source, window=window, **options) as data:
        assert data.mode == ("window" if window else "fits")
        cold = read(data.epoch(), tree)
        assert all(name in str(data.warnings) for name in ("cut.jpg", "other.bin", "closed.bin"))
    assert (len(cold), {*cold}) == (63, {*numbered(60)})
    stagecache.stage(source, **options).release()
    with stagecache.stream(source, offline=True, **options) as data:
        assert read(data.epoch(), tree) == cold


@pytest.mark.parametrize("window", [None, "300kB"])
def test_listed_files_that_the_source_lacks_are_named_and_have_no_limit(bucket, window):
    tree = numbered(70)
    sums = {name: hashlib.md5(body).hexdigest() for name, body in tree.items()}
    sums |= {f"absent/{number}": "0" * 32 for number in range(100_001)}
    listed = "".join(f"{digest}  {name}\n" for name, digest in sums.items())
    source = bucket.put_tree(tree | {"MD5SUMS": listed.encode()})
    options = {"on_bad": "skip", "checksums": "MD5SUMS", "exclude": "MD5SUMS"}
    with stagecache.stream(source, window=window, **options) as data:
        assert data.mode == ("window" if window else "fits")
        assert "Skipped 100,001 bad files: 'absent/0'" in data.warnings[0].message
        assert sorted(read(data.epoch(), tree)) == sorted(tree)
    with stagecache.stage(source, **options) as staged:
        assert read_tree(staged.path) == tree


def test_a_bad_file_fails_it_by_default_and_is_never_handed_out(bucket, tree):
    source = bucket.put_tree(tree | {"0/cut.jpg": half(image())})

    def train():
        with stagecache.stream(source) as data:
            read(data.epoch(), tree)

    error = error_of(train)
    assert (error.code, error.details[0]["path"]) == ("bad_content", "0/cut.jpg")


def test_large_and_encoded_files_are_whole_when_they_are_handed_out(bucket):
    tree = {"a/large.bin": noise(9 << 20), "a/text.txt": b"words " * 9999}
    bucket.put("a/large.bin", tree["a/large.bin"])
    bucket.put(
        "a/text.txt", gzip.compress(tree["a/text.txt"]), headers={"content-encoding": "gzip"}
    )
    with stagecache.stream(bucket.url()) as data:
        assert sorted(read(data.epoch(), tree)) == sorted(tree)


@pytest.mark.parametrize("window", [None, "250kB"])
def test_a_group_comes_together_and_side_files_are_there_from_the_start(bucket, window):
    tree = {f"images/{n}.jpg": image(seed=n) for n in range(30)}
    tree |= {f"labels/{n}.txt": b"%d" % n for n in range(30)} | {"classes.txt": b"cat"}
    with stagecache.stream(bucket.put_tree(tree), group=True, window=window) as data:
        assert {name: path.read_bytes() for name, path in data.side_files.items()} == {
            "classes.txt": b"cat"
        }
        assert data.names == sorted(name for name in tree if name.startswith("images"))
        pairs = sorted(read(files, tree) for files in data.epoch())
    assert pairs == sorted([f"images/{n}.jpg", f"labels/{n}.txt"] for n in range(30))


def test_an_archive_is_staged_first(bucket, tree, capsys):
    bucket.put("all.zip", zip_bytes(tree))
    with stagecache.stream(bucket.url("all.zip"), extract=True) as data:
        assert sorted(read(data.epoch(), tree)) == sorted(tree)
    assert "With extract, a stream needs the whole dataset" in capsys.readouterr().err
    error = error_of(lambda: stagecache.stream(bucket.url("all.zip"), extract=True, window="1MB"))
    assert "With extract, a stream needs the whole dataset" in error.message


@pytest.mark.parametrize("window", [None, "250kB"])
def test_it_chooses_the_files_that_a_staging_does(bucket, window):
    tree = numbered(240)
    source = bucket.put_tree(tree).rstrip("/")
    for end, options in (
        ("/[01]/*.bin", {}),
        ("", {"sample": "25%", "seed": 3}),
        ("", {"files_from": sorted(tree)[::4]}),
        ("", {"shard": "1/3"}),
    ):
        with stagecache.stream(source + end, window=window, **options) as data:
            assert data.mode == ("window" if window else "fits")
            names = sorted(read(data.epoch(), tree))
        with stagecache.stage(source + end, **options) as staged:
            assert names == sorted(read_tree(staged.path))
        bucket.put_tree(tree := numbered(240))


@pytest.mark.parametrize("shard", [None, "0/1"])
def test_a_lock_gives_the_same_epoch_before_the_end(
    bucket, tree, held_back, shared_node, tmp_path, capsys, shard
):
    source = bucket.put_tree(tree | {"0/cut.jpg": half(image())})
    options = {"lock": tmp_path / "data.lock", "on_bad": "skip", "shard": shard}
    with stagecache.stream(source, **options) as data:
        first = read(data.epoch(), tree)
    assert "Until its lock lists the files" in capsys.readouterr().err
    shared_node.json("evict", source)
    if not shard:
        bucket.put("0/added.bin", b"new")
    last = held_back(first[-1])
    with stagecache.stream(source, **options) as data:
        epoch = data.epoch()
        early = read(islice(epoch, 39), tree)
        assert status_of(shared_node)["streams"][0]["state"] == "streaming"
        last.set()
        assert early + read(epoch, tree) == first
        wait_until(lambda: status_of(shared_node)["streams"][0]["state"] == "cached")
        assert read(data.epoch(), tree) == first


def test_a_window_follows_a_lock_to_earlier_versions(minio_s3, node, become, tmp_path):
    become(node, minio_s3.env)
    minio_s3.server.keep_versions(minio_s3.name)
    source, lock = minio_s3.put_tree(tree := numbered(60)), tmp_path / "data.lock"
    node.stage(source, "--lock", lock, "--hold", "0")
    node.json("evict", source)
    minio_s3.put(min(tree), b"other")
    minio_s3.delete(max(tree))
    with stagecache.stream(source, lock=lock, window="250kB") as data:
        assert (data.mode, data.names) == ("window", sorted(tree))
        assert sorted(read(data.epoch(), tree)) == sorted(tree)
        node.kill(workers=False)
        with pickle.loads(pickle.dumps(data)) as copy:
            assert sorted(read(copy.epoch(1), tree)) == sorted(tree)


@pytest.mark.parametrize("window", [None, "250kB"])
@pytest.mark.parametrize("fault", ["other bytes", "refused"])
def test_no_file_stands_in_for_a_locked_one(bucket, shared_node, tmp_path, window, fault):
    source, lock = bucket.put_tree(tree := numbered(60)), tmp_path / "data.lock"
    shared_node.stage(source, "--lock", lock, "--on-bad", "skip", "--hold", "0")
    shared_node.json("evict", source)
    if fault == "refused":
        bucket.front.on(proxy.s3_error(403, "AccessDenied"), max(tree))
    else:
        bucket.put(max(tree), bytes(2000))

    def train():
        with stagecache.stream(source, lock=lock, on_bad="skip", window=window) as data:
            read(data.epoch(), tree)

    error = error_of(train)
    assert (error.code, error.details[0]["path"]) == ("version_mismatch", max(tree))


def test_a_pack_and_a_name_that_is_not_utf_8_stream_too(bucket, tree, tmp_path):
    tree |= {os.fsdecode(b"0/caf\xe9.bin"): b"x"}
    stagecache.stage(write_tree(tmp_path / "plain", tree), pack=tmp_path / "pack").release()
    with stagecache.stream(tmp_path / "pack") as data:
        assert sorted(read(data.epoch(), tree)) == sorted(tree)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"window": "big"}, "'window' cannot be 'big'"),
        ({"window": 0}, "'window' cannot be 0"),
        ({"window": "10kB"}, "needs at least"),
        ({"keep": -1}, "'keep' cannot be -1"),
        ({"seed": 0.5}, "'seed' cannot be 0.5"),
        ({"seed": None}, "seed cannot be None"),
        ({"side_files": "*.txt"}, "only from grouped samples"),
        ({"includ": "*"}, "Did you mean 'include'?"),
        ({"windows": "1GB"}, "Did you mean 'window'?"),
        ({"shuffle": "False"}, "'shuffle' cannot be 'False'"),
        ({"copy_to": ""}, "cannot be ''"),
        ({"include": "*.png"}, "leaves no file"),
    ],
)
def test_a_mistake_is_named(bucket, tree, options, words):
    source = bucket.put_tree(tree)
    error = error_of(lambda: stagecache.stream(source, **options))
    assert words in f"{error.message} {error.hint}"


def test_it_goes_on_with_its_listing_after_the_daemon_is_killed(node, tree, scripted_s3, become):
    become(node, scripted_s3.env)
    source, names = scripted_s3.put_tree(tree), sorted(tree)
    stall = scripted_s3.front.on(proxy.stall(None), names[30])
    with stagecache.stream(source, shuffle=False) as data:
        epoch = data.epoch()
        early = [*islice(epoch, 30)]
        wait_until(lambda: stall.fired and node.journalled_files() == len(names) - 1)
        node.kill(workers=False)
        scripted_s3.front.heal()
        scripted_s3.put("0/added.bin", b"new")
        scripted_s3.put(names[0], b"fetched already")
        assert read([*early, *epoch], tree) == names
    assert len(scripted_s3.front.downloads()) == 41
    assert read_tree(node.stage(source)["path"])[names[0]] == b"fetched already"


def test_a_file_that_has_changed_since_the_listing_is_named(bucket, tree):
    source, name = bucket.put_tree(tree), max(tree)
    bucket.front.on(proxy.call(lambda: bucket.put(name, b"other")), name, times=1)

    def train():
        with stagecache.stream(source) as data:
            read(data.epoch(), tree)

    error = error_of(train)
    assert (error.code, error.details[0]["path"]) == ("source_changed", name)


def test_an_outage_fails_only_the_consumer_that_waits_for_it(bucket, tree):
    source, names = bucket.put_tree(tree), sorted(tree)
    bucket.front.on(proxy.s3_error(500, "InternalError"), names[20])
    with stagecache.stream(source, shuffle=False) as data:
        paused, seen = data.epoch(), []
        first = next(paused)
        error = error_of(lambda: seen.extend(map(name_of, data.epoch())))
        assert (error.code, seen) == ("source_unreachable", names[:20])
        bucket.front.heal()
        assert read([first, *paused], tree) == names
        assert read(data.epoch(start=20), tree) == names[20:]


def test_users_of_the_system_daemon_stream_what_they_may_read():
    script = """
import stagecache, sys
for window in "250kB", None:
    with stagecache.stream(sys.argv[1], window=window) as data:
        sizes = [len(path.read_bytes()) for path in data.epoch()]
        print(data.mode, sum(sizes), next(data.epoch()), flush=True)
        input()
"""
    with SharedNode() as site:
        site.start()
        source = site.source(site.team, numbered(100))
        job = site.alice.spawn(sys.executable, "-c", script, source, stdin=subprocess.PIPE)
        for mode in "window", "fits":
            found, size, path = job.stdout.readline().split()
            assert (found, size) == (mode, "200000")
            assert site.alice.can("test", "-r", path)
            assert not site.bob.can("test", "-r", path)
            assert site.bob.call("GET", "/v1/status")["streams"] == []
            print(file=job.stdin, flush=True)
        assert site.alice.finish(job).returncode == 0
