import os
import subprocess
import sys
from pathlib import Path

ABSENT = ["dagster", "dagster_pipes", "diffusers", "hypothesis", "playwright"]


def test_the_gpu_tests_collect_on_a_bare_machine(tmp_path):
    blocking = f"import sys\nsys.modules.update(dict.fromkeys({ABSENT}))\n"
    (tmp_path / "sitecustomize.py").write_text(blocking)
    bare = {"PYTHONPATH": str(tmp_path), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    answer = subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu", "tests", "--device", "cpu"],
        cwd=Path(__file__).parents[2],
        env=os.environ | bare | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert answer.returncode == 0, answer.stdout + answer.stderr
    assert "no CUDA device" in answer.stdout
