"""The benchmarks are too slow to run here, but moving a name must not break them unseen."""

import importlib
import pkgutil

import benchmarks


def test_every_benchmark_finds_what_it_imports():
    names = [module.name for module in pkgutil.iter_modules(benchmarks.__path__, "benchmarks.")]
    assert "benchmarks.trainers" in names
    for name in names:
        assert importlib.import_module(name).__doc__
