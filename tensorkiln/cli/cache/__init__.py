"""`tensorkiln cache`: looking after a cache or a training set."""

from cyclopts import App, Parameter

from tensorkiln.cli.cache import browse, copy, upkeep

cache = App(
    name="cache",
    help="Look after a cache or a training set.",
    version_flags=[],
    # Parsing inherits this from the program, but the generated manual does not.
    default_parameter=Parameter(negative=()),
)

cache.command(browse.info)
cache.command(browse.ls)
cache.command(browse.diff)
cache.command(upkeep.verify)
cache.command(upkeep.repair)
cache.command(upkeep.gc)
cache.command(upkeep.tag)
cache.command(copy.copy)
cache.command(
    "tensorkiln.cli.cache.adopt:adopt",
    name="adopt",
    help="Take over a folder of index.json and bare shards, without encoding it again.\n\n"
    "Give the flags that `tensorkiln embed` will get. A dry run checks the lengths alone.",
)
