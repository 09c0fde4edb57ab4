import pytest

from tensorkiln.core.files.paths import any_path
from tests.store.toy import Toy


@pytest.fixture(params=["folder", "bucket"])
def toy(request, tmp_path):
    place = request.getfixturevalue("bucket") if request.param == "bucket" else tmp_path
    return Toy(any_path(f"{place}/cache"))


@pytest.fixture
def local_toy(tmp_path):
    """For what only a file system has, such as permissions and a reader's lock."""
    return Toy(tmp_path / "cache")
