"""A `media:` entry."""

from tensorkiln.assets.cache_steps import CacheSteps
from tensorkiln.assets.media import media_sources, preview
from tensorkiln.jobs.caches import cache_workflow
from tensorkiln.jobs.workflow import Workflow
from tensorkiln.project.file import Project
from tensorkiln.vision.pipeline import MEDIA
from tensorkiln.vision.settings import MediaSettings


def media_workflow(name: str, entry: MediaSettings, project: Project) -> Workflow:
    steps = CacheSteps(name, MEDIA, entry, "media_table", preview)
    return cache_workflow(steps, media_sources(name, entry), project)
