"""The files of a cache. `docs/formats.md` describes them."""
