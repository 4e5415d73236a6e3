"""Objects with `Content-Encoding: gzip` are verified as stored, and staged decoded."""

import contextlib
import gzip
import hashlib
import os
import subprocess
import time
from pathlib import Path

import pytest

from lab import proxy, samples
from lab.admin import tamper
from lab.archives import zip_bytes
from lab.members import Team
from lab.quick_node import QuickNode
from lab.scripted_s3 import ScriptedS3
from lab.trees import read_tree, write_tree
from lab.web import Nginx, ScriptedWeb
from stagecache import StagecacheError
from stagecache.sources.spans import decoded
from stagecache.store.manifest import newer_rules, open_tree

MIB = 2**20
GZIP = {"content-encoding": "gzip"}
# What the objects in released/undecoded.tar.gz hold. Its cache and pack have `labels.csv` as gzip.
LABELS = b"id,label\n1,cat\n"
STORED = bytes.fromhex("1f8b0800000000000003010f00f0ff") + LABELS + gzip.compress(LABELS)[-8:]


@pytest.fixture
def node(shared_node):
    return shared_node


@pytest.fixture
def bucket(minio_s3, node):
    node.env |= minio_s3.env
    return minio_s3


@pytest.fixture
def patient_node(minio_s3, tmp_path):
    """A busy MinIO can take longer over a large listing than the shared node waits."""
    with contextlib.closing(QuickNode(tmp_path)) as node:
        node.env |= minio_s3.env
        yield node


def text():
    return os.urandom(20).hex().encode() * 1000


def large():
    """More than is buffered, as stored too."""
    return os.urandom(9 * MIB) + bytes(MIB)


def encode(bucket, tree, folder="d"):
    for name, content in tree.items():
        bucket.put(f"{folder}/{name}", gzip.compress(content, 1, mtime=0), ContentEncoding="gzip")
    return bucket.url(folder)


def codes(staging):
    return [warning["code"] for warning in staging["warnings"]]


def forget(node, source):
    node.json("release", source, "--all")
    node.json("evict", source)


@pytest.mark.parametrize("server", ["minio_s3", "scripted_gcs", "nginx"])
def test_only_a_name_that_says_gzip_stays_encoded(node, request, tmp_path, server):
    tree = {"labels.csv": text(), "large.bin": large(), "empty": b"", "set.zip": zip_bytes({})}
    stored = {name: gzip.compress(content, 1) for name, content in tree.items()}
    stored["two members"], tree["two members"] = gzip.compress(b"a") + gzip.compress(b"b"), b"ab"
    as_stored = {"more.csv.gz": gzip.compress(text()), "mislabelled": text()}
    tree, stored = tree | as_stored, stored | as_stored
    with contextlib.ExitStack() as stack:
        if server == "nginx":
            rule = "location ~ [^/]$ { add_header Content-Encoding gzip; }"
            origin = stack.enter_context(Nginx(tmp_path, rule))
            write_tree(origin.files / "d", stored)
            source = origin.source("d")
        else:
            origin = request.getfixturevalue(server)
            label = "ContentEncoding" if server == "minio_s3" else "contentEncoding"
            for name, content in stored.items():
                origin.put(f"d/{name}", content, **{label: "gzip"})
            source = origin.url("d")
        first = node.stage(source, env=origin.env)
        assert read_tree(first["path"]) == tree
        assert first["bytes"] == sum(map(len, tree.values()))
        assert first["verified"]["size_only" if server == "nginx" else "provider_checksum"] == 7
        assert codes(first) == ["content_encoding"]
        again = node.stage(source, "--max-age", "0", env=origin.env)
        assert (again["path"], again["fetched_bytes"]) == (first["path"], 0)
        assert codes(again) == ["content_encoding"]
    assert newer_rules(open_tree(Path(first["path"]).parent)) == [
        "an object with Content-Encoding: gzip is staged decoded"
    ]


def test_another_tree_reuses_a_decoded_file_and_a_repair_decodes_again(node, bucket):
    tree = {"labels.csv": text(), "other.csv": text()}
    first = node.stage(source := encode(bucket, tree))
    part = node.stage(source, "--include", "other.csv")
    assert (read_tree(part["path"]), part["fetched_files"]) == ({"other.csv": tree["other.csv"]}, 0)
    tamper(Path(first["path"], "labels.csv"), b"scribble")
    repaired = node.stage(source, "--version", first["version"])
    assert (read_tree(repaired["path"]), repaired["fetched_files"]) == (tree, 1)


@pytest.mark.parametrize("order", [1, -1])
def test_equal_stored_bytes_are_not_lent_between_encodings(node, bucket, order):
    content = text()
    encode(bucket, {"table": content}, "encoded")
    bucket.put("plain/table", stored := gzip.compress(content, 1, mtime=0))
    for folder, expected in [("plain", stored), ("encoded", content)][::order]:
        assert read_tree(node.stage(bucket.url(folder))["path"]) == {"table": expected}


def test_an_encoding_that_is_edited_under_one_etag_is_noticed(node, bucket, tmp_path):
    stored = gzip.compress(content := text())
    for label, expected in [({}, stored), ({"ContentEncoding": "gzip"}, content), ({}, stored)]:
        bucket.put("d/table", stored, **label)
        staging = node.stage(bucket.url("d"), "--pack", tmp_path / "pack")
        assert read_tree(staging["path"]) == {"table": expected}


def test_an_encoding_that_is_set_within_a_generation_is_noticed(node, scripted_gcs):
    stored = gzip.compress(content := text())
    for encoding, expected in [(None, stored), ("gzip", content)]:
        scripted_gcs.put("d/table", stored, generation="7", contentEncoding=encoding)
        staging = node.stage(scripted_gcs.url("d"), env=scripted_gcs.env)
        assert read_tree(staging["path"]) == {"table": expected}


def test_checks_and_checksums_see_the_decoded_bytes(node, bucket):
    tree = {"a.png": samples.image("PNG"), "labels.csv": text()}
    lines = [f"{hashlib.sha256(content).hexdigest()}  {name}\n" for name, content in tree.items()]
    source = encode(bucket, tree | {"SUMS": "".join(lines).encode()})
    assert node.stage(source, "--checksums", "SUMS")["verified"]["user_checksum"] == 2
    encode(bucket, {"cut.png": samples.image("PNG")[:-20]})
    assert [detail["path"] for detail in node.fail(source)["details"]] == ["cut.png"]


def test_an_encoded_archive_is_unpacked(node, bucket):
    members = {"a.txt": text()}
    source = encode(bucket, {"set.zip": zip_bytes(members)})
    assert read_tree(node.stage(source, "--extract")["path"]) == members
    assert node.stage(source, "--extract")["fetched_files"] == 0


def test_a_broken_gzip_stream_is_a_bad_file(node, bucket):
    source = encode(bucket, tree := {"sound": text()})
    bucket.put("d/cut", gzip.compress(text())[:-9], ContentEncoding="gzip")
    error = node.fail(source)
    assert (error["code"], "cut short" in error["message"]) == ("bad_content", True)
    assert read_tree(node.stage(source, "--on-bad", "skip")["path"]) == tree


def test_a_pack_holds_decoded_files_and_lends_them(node, bucket, tmp_path):
    tree = {"labels.csv": text(), "zeros": bytes(9 * MIB), "large": large()}
    source, dest = encode(bucket, tree), tmp_path / "pack"
    version = node.json("pack", source, dest)["version"]
    forget(node, source)
    bucket.front.forget()
    assert read_tree(node.stage(source, "--pack", dest)["path"]) == tree
    assert node.stage(source)["version"] == version
    assert not bucket.front.downloads()
    forget(node, source)
    assert read_tree(node.stage(dest)["path"]) == tree
    forget(node, dest)
    for shard in dest.glob("*.tar"):
        shard.write_bytes(b"x" * shard.stat().st_size)
    assert read_tree(node.stage(source, "--pack", dest)["path"]) == tree


def test_peers_pass_on_decoded_files(node, bucket, tmp_path, monkeypatch):
    tree = {"a": text(), "b": text(), "c": text(), "zeros": bytes(9 * MIB), "large": large()}
    source = encode(bucket, tree)
    for name, value in (bucket.env | {"HOME": node.home}).items():
        monkeypatch.setenv(name, str(value))
    with contextlib.closing(QuickNode(tmp_path / "other")) as other:
        other.json("status")
        with Team([node.root, other.root], source) as team:
            stagings = team.stage()
        assert [read_tree(staging.path) for staging in stagings] == [tree, tree]
        assert sum(staging.fetched_files for staging in stagings) == len(tree)
        assert [n.stage(source, env=bucket.env)["fetched_files"] for n in (node, other)] == [0, 0]


def test_room_is_needed_for_the_decoded_size_and_the_download_is_kept(tmp_path):
    content = os.urandom(9 * MIB) + bytes(40 * MIB)
    with (
        ScriptedWeb(tmp_path / "web") as web,
        contextlib.closing(QuickNode(tmp_path / "n")) as node,
    ):
        web.files["table"] = gzip.compress(content, 1)
        web.always(proxy.reply_headers(GZIP))
        error = node.fail(web.source("table"), env=web.env | {"STAGECACHE_MAX_SIZE": "30MB"})
        assert error["code"] == "no_space"
        node.kill()
        staging = node.stage(web.source("table"), env=web.env)
        assert Path(staging["path"]).read_bytes() == content
        assert staging["fetched_bytes"] < 4 * MIB


def test_a_resumed_staging_decodes_while_the_listing_runs(patient_node, minio_s3):
    node, bucket, tree = patient_node, minio_s3, {"a.csv": text()}
    source = encode(bucket, tree)
    tree |= {f"z/{number}": b"%d" % number for number in range(1100)}
    bucket.put_tree({name: tree[name] for name in tree if name != "a.csv"}, "d")
    bucket.front.on(proxy.s3_error(403, "AccessDenied"), "a.csv")
    assert node.fail(source)["code"] == "access_denied"
    bucket.front.heal()
    late = proxy.call(lambda: time.sleep(0.5))
    bucket.front.on(late, when=lambda request: "list-type" in request.target, skip=1)
    assert read_tree(node.stage(source)["path"]) == tree


def test_small_files_that_decode_past_the_quota_are_refused(minio_s3, tmp_path):
    source = encode(minio_s3, {str(number): bytes(4 * MIB) + text() for number in range(10)})
    with contextlib.closing(QuickNode(tmp_path)) as node:
        error = node.fail(source, env=minio_s3.env | {"STAGECACHE_MAX_SIZE": "10MB"})
        assert error["code"] == "no_space"
        assert sum(path.stat().st_size for path in node.root.glob("work/**/*")) < 10**7


def test_expansion_is_limited():
    member, sizes = gzip.compress(bytes(16 * MIB)), []
    with pytest.raises(StagecacheError) as raised:
        sizes.extend(map(len, decoded("bomb", iter([member] * 300), 300 * len(member))))
    assert raised.value.code == "limit_exceeded"
    assert 3.99e9 < sum(sizes) <= 4e9


def serve_released(origin, node):
    """A dataset's id depends on its endpoint, so that has a fixed name, behind a proxy."""
    name = origin.make_bucket("released")
    origin.put(name, "d/labels.csv", STORED, headers=GZIP)
    origin.put(name, "d/more.csv.gz", STORED, headers=GZIP)
    node.env |= {"HTTP_PROXY": origin.url, "AWS_ENDPOINT_URL": "http://origin.test"}
    return "s3://released/d"


def test_what_the_first_release_left_encoded_opens_but_is_not_current(tmp_path):
    old = {"labels.csv": STORED, "more.csv.gz": STORED}
    with ScriptedS3() as origin, contextlib.closing(QuickNode(tmp_path)) as node:
        kept = Path(__file__).parents[1] / "released" / "undecoded.tar.gz"
        subprocess.run(["tar", "-xzf", kept, "-C", tmp_path], check=True)
        source = serve_released(origin, node)
        first = node.stage(source, "--offline")
        assert read_tree(first["path"]) == read_tree(node.stage(node.home / "pack")["path"]) == old
        assert not origin.requests
        tamper(Path(first["path"], "labels.csv"), b"scribble")
        assert read_tree(node.stage(source, "--version", first["version"])["path"]) == old
        assert read_tree(node.stage(source, "--include", "*.csv")["path"]) == {"labels.csv": LABELS}
        assert read_tree(node.stage(source)["path"]) == old | {"labels.csv": LABELS}
        assert not origin.downloads("more.csv.gz")
        node.kill()
        node.root = node.env["STAGECACHE_ROOT"] = node.root.with_name("empty")
        through_pack = node.stage(source, "--pack", node.home / "pack")
        assert read_tree(through_pack["path"]) == old | {"labels.csv": LABELS}
        assert not origin.downloads("more.csv.gz")
