import pytest

from tensorkiln.tables import Column, read_table

COLUMNS = [Column(("id",), False, "--id-column"), Column(("prompt", "text"), True, "--column")]


@pytest.fixture(scope="session")
def read(tmp_path_factory):
    """Writes a file, and gives all that the reader yields for it."""
    folder = tmp_path_factory.mktemp("tables")

    def run(name, content, columns=COLUMNS, encoding=None):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_table(folder / name, columns, encoding))

    return run
