import os

import pytest

from tests.lab.node import LOOPBACK_ONLY, Node

os.environ.update(LOOPBACK_ONLY)

pytest_plugins = ["tests.lab.fixtures_buckets"]


@pytest.fixture
def node(tmp_path):
    node = Node(tmp_path / "node")
    yield node
    node.close()
