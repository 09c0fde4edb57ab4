import pytest

from tests.store.toy import Toy


@pytest.fixture
def toy(tmp_path):
    return Toy(tmp_path / "cache")
