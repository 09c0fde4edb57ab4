from tests.platform.conftest import project, train

__all__ = ["project", "train"]
