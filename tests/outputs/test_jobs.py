"""From one job to the next: restoring, deleting, outages, room, and two jobs at once."""

import os
from pathlib import Path

import pytest

from lab.jobs import Job, restored, visible
from lab.parts import wait_until
from lab.shared_node import SharedNode
from lab.trees import read_tree, write_tree
from tests.daemon.test_metrics import values as metrics_of


def output_of(node, dest):
    return next(each for each in node.json("outputs")["outputs"] if each["dest"] == str(dest))


def test_a_pattern_limits_what_is_restored_and_later_steps_are_newer(here, dest):
    write_tree(dest, tree := {"ckpt-10.pt": b"10", "ckpt-9.pt": b"9", "video.raw": b"long"})
    os.utime(dest / "ckpt-10.pt", (1e9, 1e9))
    job = Job(here, dest, "--output-restore", "*.pt")
    assert [p.name for p in sorted(job.folder.iterdir(), key=os.path.getmtime)] == [*tree][1::-1]
    job.end()
    assert visible(dest) == restored(here, f"{dest}/") == tree


@pytest.mark.parametrize("word", ["out", "--save=./out/last.pt", "{out}/out", "about/out"])
def test_an_output_whose_braces_were_forgotten_gets_a_warning(here, dest, word):
    said = here.run("run", "--output", f"out={dest}", "--", "true", word).stderr
    assert ("has out without braces" in said) == (word in ("out", "--save=./out/last.pt"))


def test_a_file_that_was_never_sent_wins_and_a_sent_one_does_not(here, dest):
    (job := Job(here, dest)).save({"a/sent": b"old", "b/unsent": b"old"}).end()
    write_tree(job.folder, {"b/unsent": b"local"})
    write_tree(dest, {"a/sent": b"newer"})
    assert restored(here, dest) == visible(dest) == {"a/sent": b"newer", "b/unsent": b"local"}


def test_a_deleted_file_comes_back_on_no_node_and_is_deleted_only_if_asked(here, there, dest):
    write_tree(dest, tree := {"a.pt": b"1", "b/b.pt": b"2", "c.pt": b"3"})
    Job(here, dest).do("os.unlink('a.pt')").end()
    assert visible(dest) == tree
    assert [*sorted(restored(here, dest))] == ["b/b.pt", "c.pt"]
    Job(there, dest, "--output-delete", "out").do("os.unlink('b/b.pt')").end()
    assert visible(dest) == {"a.pt": b"1", "c.pt": b"3"}
    assert restored(here, dest) == {"c.pt": b"3"}


def test_a_folder_that_was_emptied_between_jobs_is_restored(here, dest):
    (job := Job(here, dest)).save(tree := {"last.pt": b"a week's work"}).end()
    (job.folder / "last.pt").unlink()
    assert restored(here, dest, "--output-delete", "out") == visible(dest) == tree


def test_a_checkpoint_is_not_deleted_for_one_that_was_never_finished(here, dest):
    write_tree(dest, tree := {"ckpt-1.pt": b"good"})
    job = Job(here, dest, "--output-delete", "out")
    job.do("os.unlink('ckpt-1.pt'); begin('ckpt-2.pt', b'half')").die()
    assert visible(dest) == restored(here, dest) == tree


def test_links_odd_names_and_a_folder_in_the_place_of_a_file(here, there, dest):
    write_tree(dest, {"best": b"was a file"})
    job = Job(here, dest).do("os.unlink('best')")
    job.save(tree := {"best/a.pt": b"1", "best/b.pt": b"2", os.fsdecode(b"caf\xe9\n"): b"3"})
    job.do("os.symlink(os.path.abspath('best/a.pt'), 'last'); os.symlink('../..', 'away')").end()
    assert b"was a file" in read_tree(dest).values()
    job = Job(there, dest)
    assert sorted(os.listdir(job.folder)) == ["best", os.fsdecode(b"caf\xe9\n"), "last"]
    assert {name: (job.folder / name).read_bytes() for name in tree} == tree
    assert (job.folder / "last").resolve() == job.folder / "best/a.pt"
    assert "Leaving out the link 'away'" in job.end()


def test_two_jobs_that_write_one_file_are_both_told_and_neither_file_is_lost(here, there, dest):
    first, second = Job(here, dest), Job(there, dest)
    first.save({"a/last.pt": b"first", "b/config": b"same"})
    wait_until(lambda: (dest / "a/last.pt").exists() and (dest / "b/config").exists())
    said = second.save({"a/last.pt": b"second", "b/config": b"same"}).end()
    assert "Another job has written 'a/last.pt' too" in said
    assert "config" not in said
    assert "Another job on this node" in Job(here, dest).end()
    said = first.end()
    assert "Another job on this node" in said
    assert sorted(read_tree(dest).values()) == [b"first", b"same", b"second"]


def test_the_job_that_wrote_first_is_told_when_it_ends(here, dest):
    job = Job(here, dest).save({"last.pt": b"first"})
    wait_until((dest / "last.pt").exists)
    wait_until(lambda: not output_of(here, dest)["unsent_files"])
    write_tree(dest, {"last.pt": b"second"})
    assert "Another job has replaced 'last.pt'" in job.end()


def test_unsent_files_are_listed_never_evicted_and_sent_by_one_command(node, dest, tmp_path):
    node.env |= {"STAGECACHE_MAX_SIZE": "1MB"}
    source = write_tree(tmp_path / "data", {"a": bytes(600_000)})
    job = Job(node, dest, "--quiet")
    dest.rmdir()
    dest.touch()
    said = job.do("save('last.bin', b'x' * 600_000); sys.exit(7)").end(7)
    assert "stagecache outputs send" in said
    assert "unsent: 'last.bin'" in node.run("outputs").stdout
    wait_until(lambda: output_of(node, dest)["state"] == "unsent")
    (shown,) = node.json("status")["outputs"]
    assert (shown["unsent_bytes"], shown["error"]["code"]) == (600_000, "invalid_request")
    assert str(dest) in node.run("status").stdout
    assert metrics_of(node)["output_unsent_bytes"] == 600_000
    node.json("prune")
    error = node.fail(source)
    assert (error["code"], "outputs" in error["message"] + error["hint"]) == ("no_space", True)
    assert node.run("outputs", "send").returncode == 1

    dest.unlink()
    node.json("outputs", "send")
    assert visible(dest) == {"last.bin": b"x" * 600_000}
    wait_until(lambda: output_of(node, dest)["state"] == "sent")
    node.stage(source)
    assert not job.folder.exists()
    refused = node.run("run", "--output", f"out={dest}", "--", "true")
    assert (refused.returncode, "no_space" in refused.stderr) == (1, True)


def test_reserved_room_is_not_given_to_a_staging(node, dest, tmp_path):
    node.env |= {"STAGECACHE_MAX_SIZE": "1MB"}
    source = write_tree(tmp_path / "data", {"a": bytes(600_000)})
    refused = node.run("run", "--output", f"out={dest}", "--output-reserve", "2MB", "--", "true")
    assert (refused.returncode, "no_space" in refused.stderr) == (1, True)
    job = Job(node, dest, "--output-reserve", "600kB")
    assert node.fail(source)["code"] == "no_space"
    job.end()
    wait_until(lambda: not (node.json("outputs")["outputs"] or node.uploaders()), 5)
    node.stage(source)


def test_on_a_shared_node_users_write_in_their_own_roots_and_never_in_the_systems():
    with SharedNode() as machine:
        alice, source = machine.start().alice, machine.source(machine.data, {"a": b"1"})
        dest, script = (
            alice.home / "runs",
            "mkdir {out}/b; cp {}/a {out}/b; chmod 500 {out}/b; echo {} {out}",
        )
        result = alice.run("run", source, "--output", f"out={dest}", "--", "sh", "-c", script)
        assert visible(dest) == {"b/a": b"1"}, result.stderr
        data, folder = map(Path, result.stdout.split())
        assert (data.is_relative_to(machine.root), folder.is_relative_to(alice.root)) == (
            True,
            True,
        )
        assert not machine.bob.can("ls", folder)
        alice.denied("POST", "/private/outputs", {"dest": str(dest), "id": "0" * 12})
        assert not (machine.root / "outputs").exists()
        wait_until(lambda: output_of(alice, dest)["state"] == "sent", 5)
        alice.json("prune", "--user")
        assert not folder.exists()
        wait_until(lambda: not os.listdir(alice.root / "trash"), 5)


def test_python_flushes_and_sends_the_rest_at_exit(here, dest):
    write_tree(dest, {"before": b"0"})
    program = """if True:
        import os, sys, stagecache
        out = stagecache.output(sys.argv[1])
        assert out is stagecache.output(sys.argv[1]) and os.listdir(out) == ["before"]
        (out.path / "flushed").write_text("1")
        out.flush()
        assert os.path.exists(sys.argv[1] + "/flushed")
        (out.path / "rest").write_text("2")
    """
    here.python(program, dest)
    assert visible(dest) == {"before": b"0", "flushed": b"1", "rest": b"2"}


def test_an_inputs_file_names_outputs_relative_to_itself(here, tmp_path):
    text = b'[inputs]\ntrain = "data"\n[outputs]\nout = "runs"\n[outputs.plots]\ndest = "plots"\n'
    write_tree(tmp_path, {"data/a": b"1", "data.toml": text})
    script = "cat {}/a > {out}/b; cat {train}/a > $STAGECACHE_OUTPUT_PLOTS/c"
    result = here.run("run", "--inputs", tmp_path / "data.toml", "--", "sh", "-c", script)
    assert result.returncode == 0, result.stderr
    assert (visible(tmp_path / "runs"), visible(tmp_path / "plots")) == ({"b": b"1"}, {"c": b"1"})


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--output s3://bucket/runs", "has no name"),
        ("--output out=", "destination is missing"),
        ("--output out=a --output out=b", "Two outputs"),
        ("--output a=runs --output b=runs/7", "lies in that of a"),
        ("--output out=runs --output-every soon", "cannot be 'soon'"),
        ("--output a=a --output b=b --output-restore x", "names no output"),
        ("--output out=runs --output-delete out=false", "takes no value"),
        ("--output out=gdrive://MyDrive/runs", "Mount Drive"),
        ("--output out=../root/runs", "overlaps the cache root"),
        ("--output out=memory://runs", "No output can be written"),
        ("--output out=..", "overlaps the cache root"),
    ],
)
def test_a_mistake_is_named_before_the_job_starts(here, flags, cause):
    result = here.run("run", *flags.split(), "--", "echo", "started")
    assert (result.returncode, result.stdout, cause in result.stderr) == (2, "", True), (
        result.stderr
    )
