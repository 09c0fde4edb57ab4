"""The tags by which a run says how it was started."""

PIPELINE_TAG = "tensorkiln/pipeline"
PLANNED_TAG = "tensorkiln/planned"
"""On a run that follows a planning run. It keeps to that plan."""
REBUILD_TAG = "tensorkiln/rebuild"
SEEN_TAG = "tensorkiln/sources_seen"
"""The version of the sources that a sensor found quiet."""
