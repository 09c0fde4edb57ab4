from tests.store.conftest import local_toy, toy  # noqa: F401
