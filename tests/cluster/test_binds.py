from pathlib import Path

import pytest

from oellm.cluster.container.binds import folders_to_bind
from oellm.errors import UserError


def test_every_hop_of_a_link_is_bound(tmp_path):
    for name in ("home", "middle", "real/data", "blobs"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "home/link").symlink_to("../middle/link")
    (tmp_path / "middle/link").symlink_to(tmp_path / "real")
    (tmp_path / "blobs/file").touch()
    (tmp_path / "real/data/chunk").symlink_to("../../blobs/file")
    (tmp_path / "real/data/loop").symlink_to("loop")
    found = folders_to_bind([tmp_path / "home/link/data"])
    assert found == [tmp_path / name for name in ("blobs", "home", "middle", "real/data")]


def test_a_future_path_is_bound_by_what_exists_and_an_odd_name_by_its_parent(tmp_path):
    (tmp_path / "a/b,c:d").mkdir(parents=True)
    (tmp_path / "runs").mkdir()
    assert folders_to_bind([tmp_path / "runs/new/run", tmp_path / "a/b,c:d"]) == [tmp_path / "a", tmp_path / "runs"]


def test_the_images_own_folders_are_never_hidden():
    assert folders_to_bind([Path("/"), Path("/opt"), Path("/opt/absent/run")]) == [Path("/opt/absent")]
    with pytest.raises(UserError, match="cannot bind"):
        folders_to_bind([Path("/a,b")])
