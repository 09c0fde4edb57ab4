import math
import shutil
from contextlib import nullcontext

import dagster as dg
import pytest
import yaml
from safetensors.torch import load_file

from tensorkiln.checkpoints.hrm.demo import save_alone
from tensorkiln.project.file import load_project
from tensorkiln.project.home import dagster_home
from tensorkiln.resources.torchrun import Torchrun
from tensorkiln.store.format.folder import Folder
from tensorkiln.store.write.claims import build_units
from tensorkiln.store.write.plan import required_plan
from tests.tiny import PROMPTS, write_prompts


class ProjectFolder:
    """A project on disk with a real instance, driven in this process."""

    def __init__(self, root, cli):
        self.root, self._cli = root, cli
        self._instance, self._sensor_cursors = None, {}

    def configure(self, **content):
        content.setdefault("sensors", {"quiet_seconds": 0, "interval_seconds": 1})
        (self.root / "tensorkiln.yaml").write_text(yaml.safe_dump(content))

    def run(self, command, *arguments, status=0):
        return self._cli(command, *arguments, "--project", self.root, "--json", status=status)

    def status(self, name):
        return self.run("status", name).json["pipelines"][name]

    @property
    def instance(self):
        if self._instance is None:
            home = dagster_home(load_project(self.root))
            self._instance = dg.DagsterInstance.from_config(str(home))
        return self._instance

    @property
    def definitions(self):
        from tensorkiln import project_definitions

        return project_definitions(self.root)

    def execute(self, job, tags=None):
        quiet = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}
        job = self.definitions.resolve_job_def(job)
        return job.execute_in_process(quiet, self.instance, raise_on_error=False, tags=tags)

    def launch(self, request):
        """As the daemon does."""
        return self.execute(request.job_name, request.tags | {"dagster/run_key": request.run_key})

    def tick(self, name, definitions=None):
        """One look by the pipeline's sensor, whose cursor is kept as the daemon would keep it."""
        definitions = definitions or self.definitions
        context = dg.build_sensor_context(
            self.instance, cursor=self._sensor_cursors.get(name), definitions=definitions
        )
        result = definitions.resolve_sensor_def(f"{name}_sensor").evaluate_tick(context)
        self._sensor_cursors[name] = result.cursor
        for event in result.asset_events:
            self.instance.report_runless_asset_event(event)
        return result

    def settle(self, name):
        """Tick and run until the sensor asks for nothing. Gives each run's job and success."""
        runs = []
        while requests := self.tick(name).run_requests:
            [request] = requests
            runs.append((request.job_name, self.launch(request).success))
            assert len(runs) < 12, "the sensor is in a loop"
        return runs

    def metadata(self, *key, partition=None):
        """Of the asset's latest materialization."""
        wanted = dg.AssetRecordsFilter(dg.AssetKey(key), asset_partitions=partition and [partition])
        [record] = self.instance.fetch_materializations(wanted, limit=1).records
        return {name: one.value for name, one in record.asset_materialization.metadata.items()}

    def check(self, *key):
        """The latest result of the check whose name ends the key."""
        check = dg.AssetCheckKey(dg.AssetKey(key[:-1]), key[-1])
        return self.instance.get_latest_asset_check_evaluation_record(check).evaluation

    def partitions(self, name, *key):
        """Partition -> MATERIALIZED, FAILED or None."""
        keys = self.instance.get_dynamic_partitions(name)
        definition = dg.DynamicPartitionsDefinition(name=name)
        found = self.instance.get_status_by_partition(dg.AssetKey(key), keys, definition) or {}
        return {key: getattr(found.get(key), "value", None) for key in keys}

    def close(self):
        if self._instance:
            self._instance.dispose()


@pytest.fixture
def project(tmp_path, cli, monkeypatch):
    monkeypatch.delenv("DAGSTER_HOME", raising=False)
    monkeypatch.delenv("TENSORKILN_PROJECT", raising=False)
    folder = ProjectFolder(tmp_path / "my project", cli)
    folder.root.mkdir()
    yield folder
    folder.close()


@pytest.fixture
def built(monkeypatch):
    """Builds in this process, to spare each run the start of torchrun. Lists the units built."""
    units = []

    def build(self, context, lease, pipeline, settings, chosen):
        units.extend(chosen)
        build_units(pipeline, settings, required_plan(Folder(settings.out)), chosen)
        yield

    monkeypatch.setattr(Torchrun, "build", build)
    monkeypatch.setattr(Torchrun, "starting_early", lambda *_, **__: nullcontext())
    return units


@pytest.fixture
def train(project, tiny_model):
    """Writes a project with the prompt cache `train`; keywords change its entry."""
    write_prompts(project.root / "prompts/a.jsonl", PROMPTS)

    def configure(compute=None, **changes):
        entry = {"model": str(tiny_model()), "prompts": ["prompts/"], "out": "cache"}
        entry |= {"shard_size": 2, "compute_dtype": "float32"}
        project.configure(embeddings={"train": entry | changes}, compute=compute or {})

    configure()
    return configure


class Tuned:
    """A project whose cache `train` takes its model from the series `tuned`."""

    def __init__(self, project, tiny_model):
        self._project, self._model = project, tiny_model
        write_prompts(project.root / "prompts/a.jsonl", PROMPTS)
        weights = shutil.ignore_patterns("*.safetensors")
        shutil.copytree(tiny_model(), project.root / "config", ignore=weights)
        (project.root / "run").mkdir()
        self.configure()

    def configure(self, others=None, **changes):
        series = {"ckpt_path": "run", "hf_config": "config", "out_dir": "releases"}
        entry = {"model": {"release": "tuned"}, "rebuild": "auto", "prompts": "prompts"}
        entry |= {"out": "cache", "compute_dtype": "float32"} | changes
        self._project.configure(
            checkpoints={"tuned": series | {"verify": "load", "dtype": "float32"}},
            embeddings={"train": entry} | (others or {}),
        )

    def save(self, step, spoiled=False):
        state = load_file(self._model(seed=step) / "model.safetensors")
        if spoiled:
            state["model.norm.weight"].fill_(math.nan)
        save_alone({"model": state}, self._project.root / f"run/step-{step}")


@pytest.fixture
def tuned(project, tiny_model):
    return Tuned(project, tiny_model)
