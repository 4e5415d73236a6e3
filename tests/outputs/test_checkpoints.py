"""What is sent while a job runs, and what is kept back."""

import contextlib
import io
import os
import pickle
import signal
import time
import zipfile

import numpy
import psutil
import pytest

from lab import samples
from lab.jobs import Job, restored, visible
from lab.parts import wait_until
from lab.trees import read_tree, write_tree

GOOD = b"good" * 100


def zipped(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def without_crcs(archive):
    """As after `torch.serialization.set_crc32_options(False)`."""
    for member in zipfile.ZipFile(io.BytesIO(archive)).infolist():
        archive = archive.replace(member.CRC.to_bytes(4, "little"), bytes(4))
    return archive


def array_bytes():
    numpy.save(buffer := io.BytesIO(), numpy.arange(99))
    return buffer.getvalue()


def step(number, *names):
    return {f"checkpoint-{number}/{name}": b"%d" % number for name in names}


def arrives(dest, tree):
    wait_until(lambda: all((dest / name).exists() for name in tree), 8, "the files")
    wait_until(lambda: all((dest / name).read_bytes() == tree[name] for name in tree), 8)


def test_finished_files_and_open_logs_go_up_while_the_job_runs(here, dest):
    write_tree(dest, {"open/last.pt": GOOD})
    job = Job(here, dest, "--output-every", "0.2", "--output-logs", "*.out")
    logs = {"train.log": b"1\n", "events.out.tfevents.5": b"1", "slurm.out": b"1"}
    for name, content in (logs | {"open/last.pt": b"half", "checkpoint-2/b.pt": b"half"}).items():
        job.do(f"begin({name!r}, {content!r})")
    job.save({"closed/a.pt": GOOD, "renamed/b.tmp": GOOD, "checkpoint-2/a.pt": GOOD})
    job.do("os.rename('renamed/b.tmp', 'renamed/b.pt')")
    finished = {"closed/a.pt": GOOD, "renamed/b.pt": GOOD}
    arrives(dest, finished | logs)
    job.do(r"unclosed[0].write(b'2\n')")
    arrives(dest, logs := logs | {"train.log": b"1\n2\n"})
    assert visible(dest) == finished | logs | {"open/last.pt": GOOD}

    said = job.die()
    assert visible(dest) == finished | logs | {"open/last.pt": GOOD}
    assert "Kept back 'open/last.pt': its writer died" in said
    assert "Kept back 'checkpoint-2/a.pt'" in said


def test_what_a_dead_writer_left_is_named_and_set_aside_for_the_good_one(here, dest):
    write_tree(dest, {"last.pt": GOOD})
    Job(here, dest).do("begin('last.pt', b'longer than the good one' * 99)").die()
    assert "kept back: 'last.pt': its writer died" in here.run("outputs").stdout
    assert restored(here, dest) == visible(dest) == {"last.pt": GOOD}
    (output,) = [each for each in here.json("outputs")["outputs"] if each["dest"] == str(dest)]
    assert [*read_tree(output["set_aside"]).values()] == [b"longer than the good one" * 99]


def test_a_file_that_is_kept_back_can_be_sent_after_all(here, dest):
    Job(here, dest).do("begin('last.pt', b'whole after all')").die()
    here.json("outputs", "send", dest)
    assert visible(dest) == {}
    here.json("outputs", "send", dest, "--kept")
    assert visible(dest) == {"last.pt": b"whole after all"}


def test_a_file_that_fails_its_content_check_replaces_nothing_and_holds_up_no_other(here, dest):
    bad = {
        "a/cut.pt": zipped({"a/data.pkl": GOOD})[:-30],
        "b/no tensors.pt": zipped({"a/version": b"3\n"}),
        "c/cut.pkl": pickle.dumps([*range(99)])[:-5],
        "e/cut.npz": zipped({"x.npy": array_bytes()[:-8]}),
        "d/empty.safetensors": b"",
        "f/cut.h5": samples.hdf5()[:-1],
        "g/never closed.h5": samples.hdf5() + GOOD,
        "h/never closed.mat": samples.hdf5(b"MATLAB 7.3".ljust(512)) + GOOD,
        ".hidden/cut.npy": b"\x93NUMPY\1\0\x76\0{'descr'",
    }
    write_tree(dest, dict.fromkeys(bad, GOOD))
    good = {"model.pt": GOOD, "i/whole.mat": samples.hdf5(b"MATLAB 7.3".ljust(512))}
    said = Job(here, dest).save(bad | good | {"notes.zip": bad["a/cut.pt"]}).end()
    assert visible(dest) == dict.fromkeys(bad, GOOD) | good
    assert said.count("fails its content check") == len(bad) + 1


def legacy_torch():
    class Saving(pickle.Pickler):
        def persistent_id(self, value):
            return ("storage", "torch FloatStorage", "7", "cpu", 25, None) if value is ... else None

    buffer = io.BytesIO()
    for each in 0x1950A86A20F9469CFC6C, 1001, {}, {"weights": ...}, ["7"]:
        Saving(buffer, 2).dump(each)
    return buffer.getvalue() + (25).to_bytes(8, "little") + bytes(100)


def test_an_interrupted_save_is_known_by_its_content_if_the_job_lives_on(here, dest):
    tensor = b"\x80\2(X\7\0\0\0storageX\1\0\0\x000tQ."
    torch = {"a/data.pkl": tensor, "a/version": b"3\n"}
    arrays = pickle.dumps([b"." * 99_999, b"last" * 99_999], 5)
    header = pickle.dumps({"shape": (100, 4), "type": "uint8"}, 4)
    numpy.save(objects := io.BytesIO(), {"weights": GOOD})
    saves = {  # Whole, and cut.
        "checkpoint.tar": (zipped(torch | {"a/data/0": GOOD}), zipped(torch)),
        "no crcs.pt": (*map(without_crcs, (zipped(torch | {"a/data/0": GOOD}), zipped(torch))),),
        "legacy.pt": (legacy_torch(), legacy_torch()[:-50]),
        "model.sav": (arrays, arrays[:-9]),
        "ends in a dot.pkl": (arrays, arrays[: arrays.index(b"..") + 99_999]),
        "header and data.bin": (header + GOOD, header[:-9]),
        "two pickles": (header + header, header + header[:-9]),
        "objects.npy": (objects.getvalue(), objects.getvalue()[:-9]),
        "none.npz": (zipped({"x.npy": array_bytes()}), zipped({})),
        "state.json": (b'{"a": {"b": 1}, "c": 2}', b'{"a": {"b": 1}'),
        "lines.json": (b'{"a": 1}\n{"a": 2}\n', b""),
    }
    whole = {f"whole/{name}": content for name, (content, _) in saves.items()}
    cut = {f"{name}.d/{name}": content for name, (_, content) in saves.items()}
    write_tree(dest, good := dict.fromkeys(cut, b"good"))
    said = Job(here, dest).save(whole | cut).end()
    assert visible(dest) == good | whole
    assert said.count("Kept back") == len(cut)


def test_a_save_that_an_exception_cuts_short_replaces_nothing(here, dest):
    good = {
        "a/last.bin": GOOD,
        "b/last.npz": zipped({"x.npy": array_bytes(), "y.npy": array_bytes()}),
        "d/model.bin": (header := pickle.dumps({"shape": (100, 4)}, 4)) + GOOD,
    }
    cut = {"a/last.bin": GOOD[:99], "b/last.npz": zipped({"x.npy": array_bytes()})}
    cut["d/model.bin"] = header + GOOD[:99]
    whole = {"a/why.txt": b"oh", "c/smaller.pkl": pickle.dumps(1)}
    write_tree(dest, good | {"c/smaller.pkl": GOOD})
    said = Job(here, dest).save(cut | whole).do("time.sleep(1.3); sys.exit(3)").end(3)
    assert visible(dest) == good | whole
    assert said.count("smaller than the one before") == len(cut)


def test_if_a_job_that_ends_well_shrinks_a_file_that_cannot_be_checked_both_are_kept(here, dest):
    write_tree(dest, {"last.bin": GOOD})
    assert "much smaller" in Job(here, dest).save({"last.bin": b"small"}).end()
    assert visible(dest) == {"last.bin": b"small"}
    assert GOOD in read_tree(dest).values()


def test_a_whole_save_just_before_the_death_is_sent(here, dest):
    write_tree(dest, {"a/last.pt": GOOD})
    Job(here, dest).save(tree := {"a/last.pt": zipped({"weights": GOOD})}).die()
    assert visible(dest) == tree


def test_the_death_of_one_process_spoils_only_its_file(here, dest):
    job = Job(here, dest).do("child = os.fork() or (begin('a/half.pt', b'x'), time.sleep(60))")
    job.await_look("a/half.pt").do("os.kill(child, signal.SIGKILL); os.wait()")
    wait_until(lambda: "'a/half.pt': its writer died" in here.run("outputs").stdout)
    assert "Kept back 'a/half.pt'" in job.save({"b/whole.pt": GOOD}).end()
    assert visible(dest) == {"b/whole.pt": GOOD}


def test_a_death_spoils_a_file_where_the_kernel_gives_no_status(node, dest, tmp_path):
    as_before_6_15 = b"""if True:
        import os
        del os.pidfd_open
        real = os.waitstatus_to_exitcode  # /proc has it too, if only for a moment.
        os.waitstatus_to_exitcode = lambda code: None if code == 9 else real(code)
    """
    write_tree(tmp_path, {"site/sitecustomize.py": as_before_6_15})
    write_tree(dest, good := {f"{each}/last.bin": GOOD for each in "abcd"})
    write_tree(dest, whole := step(1, "model.bin", "optimizer.pt"))
    job = Job(node, dest, env={"PYTHONPATH": tmp_path / "site"})

    def write_and_vanish(name, first, second):
        """The child takes the next lines, while its parent waits."""
        job.do("os.fork() and os.wait()").do(f"begin({name!r}, {first!r})").await_look(name)
        job.do(second)
        if not second.endswith("close()"):
            job.await_look(name)
        job.do("os.kill(os.getpid(), 9)")

    write_and_vanish("a/last.bin", GOOD[:9], "0")
    write_and_vanish("b/last.bin", GOOD * 2, "0")
    write_and_vanish("c/last.bin", bytes(400), "os.pwrite(unclosed[0].fileno(), b'x', 0)")
    write_and_vanish("d/last.bin", b"x" * 100, "unclosed[0].write(b'x' * 300)")
    write_and_vanish("checkpoint-2/model.bin", b"2", "unclosed[0].close()")
    assert "this kernel does not say" in job.end()
    assert visible(dest) == good | whole | {"d/last.bin": b"x" * 400}


def test_half_a_checkpoint_and_its_pointer_stay_behind(here, there, dest):
    whole = step(1, "model.bin", "optimizer.pt") | {"latest": b"checkpoint-1"}
    Job(here, dest).save(whole).end()
    Job(here, dest).save(step(2, "model.bin") | {"latest": b"checkpoint-2"}).die()
    assert visible(dest) == restored(here, dest) == whole


def test_a_step_that_lacks_the_shards_of_a_node_is_not_restored(here, dest):
    whole = step(9, "rank0.pt", "rank1.pt")
    classes = {"0/a1.npy": b"1", "0/a2.npy": b"2", "1/a1.npy": b"3"}
    write_tree(dest, whole | classes | step(10, "rank0.pt") | {"latest": b"checkpoint-10"})
    assert restored(here, dest) == whole | classes | {"latest": b"checkpoint-9"}


def test_a_save_that_begins_during_the_check_of_the_last_spoils_nothing(here, dest):
    job = Job(here, dest).do("import fcntl; signal.signal(signal.SIGIO, signal.SIG_IGN)")
    # Under a write lease the file passes for closed, and its check waits until the lease ends.
    lease = "fcntl.fcntl(unclosed[0], fcntl.F_SETLEASE, fcntl.F_WRLCK)"
    job.do(f"begin('../model.pt', {GOOD!r}); {lease}; os.rename('../model.pt', 'model.pt')")
    job.save({"optimizer.pt": GOOD})
    time.sleep(1.6)
    job.do("unclosed[0].truncate(0); unclosed[0].close(); time.sleep(0.3)")
    said = job.save({"model.pt": GOOD}).end()
    assert (visible(dest), "Kept" in said) == ({"model.pt": GOOD, "optimizer.pt": GOOD}, False)


def test_a_file_that_is_never_left_alone_for_a_second_still_goes_up(here, dest):
    job = Job(here, dest)

    def is_sent_after_another_save():
        job.do(
            "save('last.tmp', os.urandom(99)); os.rename('last.tmp', 'last.pt'); time.sleep(0.3)"
        )
        return (dest / "last.pt").exists()

    wait_until(is_sent_after_another_save, 10)
    job.end()


@pytest.mark.parametrize("to_all", [False, True])
def test_a_warning_reaches_the_command_once_and_its_save_is_sent(here, dest, to_all):
    job = Job(here, dest, start_new_session=True).do("got = []")
    job.do("signal.signal(signal.SIGUSR1, lambda *_: got.append(1))")
    job.do("signal.signal(signal.SIGTERM, lambda *_: (save('last.pt', bytes(got)), os._exit(143)))")
    send, run = os.killpg if to_all else os.kill, psutil.Process(job.process.pid)
    before = {*run.children()}
    (witness,) = (child for child in before if child.pid != job.pid)
    witness.suspend()  # As on a machine that is too busy to run it at once.
    wait_until(lambda: witness.status() == psutil.STATUS_STOPPED)
    send(run.pid, signal.SIGUSR1)
    time.sleep(0.3)
    with contextlib.suppress(psutil.NoSuchProcess):
        witness.resume()
    wait_until(lambda: {*run.children()} - before, what="`run` to be ready for the next signal")
    job.do("while not got: time.sleep(0.01)")
    send(run.pid, signal.SIGTERM)
    wait_until(lambda: not psutil.pid_exists(job.pid))  # Else the end of its input may come first.
    job.end(143)
    assert visible(dest) == {"last.pt": b"\1"}


def test_a_save_that_sigterm_cuts_off_after_a_warning_is_kept_back(here, dest):
    write_tree(dest, {"last.pt": GOOD})
    job = Job(here, dest).do("signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])")
    job.process.send_signal(signal.SIGUSR1)
    job.do("signal.sigwait([signal.SIGUSR1]); begin('last.pt', b'x' * 999)").await_look("last.pt")
    job.do(r"""exec("os.kill(os.getppid(), 15)\nwhile True: unclosed[0].write(b'x')")""")
    assert "its writer died" in job.end(-signal.SIGTERM)
    assert visible(dest) == {"last.pt": GOOD}


def test_the_upload_outlasts_a_killed_run_and_a_killed_uploader(here, dest):
    job = Job(here, dest)
    (uploader,) = [
        p for p in here.uploaders() if any(str(job.folder.parent) in f.path for f in p.open_files())
    ]
    uploader.kill()
    job.save(first := {"a/first.pt": GOOD})
    arrives(dest, first)
    job.save(second := {"a/first.pt": zipped({"weights": GOOD})})
    job.process.kill()
    arrives(dest, second)
    job.end(-9)
