"""The first release's pickles of a `Cache` name this module."""

from tensorkiln.store.read.cache import Cache

__all__ = ["Cache"]
