"""The manual's examples are run where they can be, and the rest of it is held to the product."""

import re
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import click
import pytest

from stagecache.cli import commands
from tests.lab.archives import tar_bytes, zip_bytes
from tests.lab.drive import DriveServer
from tests.lab.gcs import ScriptedGcs
from tests.lab.node import Node
from tests.lab.parts import program
from tests.lab.samples import image
from tests.lab.trees import write_tree

CHECKOUT = Path(__file__).parent.parent
PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# An example with one of these words needs a machine of its own kind, which these files set up.
ELSEWHERE = {
    r"\bsudo\b": "test_systemd.py",
    r"\bdocker\b": "test_docker.py",
    r"\b(srun|sbatch)\b": "test_slurm.py",
    r"stage_on_ray": "test_ray.py",
    r"google\.colab": "test_notebook.py",
    r"\btf\.|YOLO|pytorch_loader": "test_recipes.py",
    r"stagecache serve": "test_rest.py",
    r"\bpytest\b|scripts/|-m benchmarks": "../.ci/run",
}
IMAGES = {f"{label}/{n}.jpg": image(seed=n) for n, label in enumerate(["cat", "dog"])}
TRAINER = """
import os, sys

def ImageFolder(path):
    assert os.listdir(path)

def train(files):
    assert files and all(map(os.path.isfile, files))

if __name__ == "__main__":
    ImageFolder(sys.argv[-1])
"""


@dataclass
class Example:
    name: str
    language: str
    text: str


def examples(*languages):
    return [
        Example(f"{page.stem}-{number}", *found)
        for page in PAGES
        for number, found in enumerate(FENCE.findall(page.read_text()), 1)
        if found[0] in languages
    ]


def each_of(chosen):
    return pytest.mark.parametrize("example", chosen, ids=lambda example: example.name)


def runs_here(example):
    return not any(re.search(words, example.text) for words in ELSEWHERE)


@pytest.fixture(scope="module")
def reader(request, tmp_path_factory):
    """A user for whom every source that the manual names exists."""
    node = Node(tmp_path_factory.mktemp("reader"))
    archives = {"cifar10.zip": zip_bytes(IMAGES), "coco/val2017.zip": zip_bytes(IMAGES)}
    shards = {"shards/0.tar": tar_bytes(IMAGES)}
    s3 = request.getfixturevalue("minio" if shutil.which("minio") else "moto")
    with ScriptedGcs() as gcs, DriveServer() as drive:
        s3.put_tree(s3.make_bucket("bucket"), archives | shards)
        s3.put("bucket", "imagenet.tar", tar_bytes(IMAGES))
        s3.put_tree("bucket", IMAGES, "train")
        s3.put_tree("bucket", IMAGES, "cifar10/train")
        s3.put_tree(s3.make_bucket("datasets"), IMAGES, "train")
        gcs.put_tree(gcs.make_bucket("bucket"), shards)
        drive.items.add_tree(drive.my_drive, "cifar", IMAGES)
        drive.items.add_tree(
            drive.my_drive, "datasets", {f"cifar10/{n}": IMAGES[n] for n in IMAGES}
        )
        nested = tar_bytes({"n01440764.tar": tar_bytes(IMAGES)})
        write_tree(node.home / "mnt/nfs", {"ILSVRC2012_img_train.tar": nested})
        write_tree(node.home / "mnt/nfs/cifar", IMAGES)
        write_tree(node.home, {"train.py": TRAINER.encode(), "content/drive/MyDrive": None})
        (node.home / "examples").symlink_to(CHECKOUT / "examples")
        node.env |= s3.env | gcs.env | drive.env
        node.env["PATH"] = f"{Path(sys.executable).parent}:{node.env['PATH']}"
        node.env["DATA"] = node.stage("s3://bucket/train")["path"]
        yield node
        node.close()


def at_home(text, node):
    return re.sub(r"(?<=[ \"])/(mnt|content)/", rf"{node.home}/\1/", text)


@each_of([example for example in examples("sh") if runs_here(example)])
def test_a_shell_example_runs(reader, example):
    for name in re.findall(r"\b(jq|curl|b3sum)\b", example.text):
        program(name)
    script = re.sub(r"(?m)^pip install .*", "", at_home(example.text, reader))
    result = reader.finish(reader.spawn("bash", "-euo", "pipefail", "-c", script))
    assert result.returncode == 0, result.stdout + result.stderr


@each_of([example for example in examples("python") if runs_here(example)])
def test_a_python_example_runs(reader, example):
    printed = reader.python(f"import stagecache\nfrom train import *\n{example.text}")
    assert printed == ""


@each_of(examples("toml"))
def test_a_config_example_loads(node, example):
    for name in re.findall(r'(?m)^\w*group = "(.*)"', example.text):
        example.text = example.text.replace(name, "0")
    node.configure(example.text)
    code = "from stagecache.config import load_settings as load; print(load().config)"
    assert node.python(code, env={"USER": "reader"}).endswith("config.toml\n")


def command_lines():
    for example in examples("sh"):
        for line in re.findall(r"(?<![\w/.=-])stagecache [a-z][^\n)>]*", example.text):
            yield pytest.param(shlex.split(line, comments=True)[1:], id=example.name)


@pytest.mark.parametrize("words", [*command_lines()])
def test_a_command_line_parses_even_if_it_cannot_run_here(words):
    command = commands
    while isinstance(command, click.Group):
        command = command.commands[words.pop(0)]
    with command.make_context("stagecache", words) as context:
        assert context.args == []


def test_every_flag_setting_code_and_route_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    record = (CHECKOUT / "tests/released/surface.txt").read_text()
    kinds = r"command .* (--[a-z-]+)\b|setting (?:\S*\.)?(\w+)$|error (\w+)|route \w+ (/v1/\w+)"
    names = {"".join(found) for found in re.findall(rf"(?m)^(?:{kinds})", record)}
    assert len(names) > 100
    assert sorted(name for name in names if name not in manual) == []


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", FENCE.sub("", page.read_text()))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", FENCE.sub("", page.read_text())):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
    assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[0].read_text()
