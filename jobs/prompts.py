"""An `embeddings:` entry."""

from tensorkiln.assets.cache_steps import CacheSteps
from tensorkiln.assets.prompts import preview, prompt_sources
from tensorkiln.jobs.caches import cache_workflow
from tensorkiln.jobs.workflow import Workflow
from tensorkiln.project.file import Project
from tensorkiln.text.pipeline import PROMPTS
from tensorkiln.text.settings import EmbedSettings


def prompts_workflow(name: str, entry: EmbedSettings, project: Project) -> Workflow:
    steps = CacheSteps(name, PROMPTS, entry, "prompt_table", preview)
    return cache_workflow(steps, prompt_sources(name, entry), project)
