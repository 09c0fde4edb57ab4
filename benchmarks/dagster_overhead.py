"""What Dagster adds: `backfill` beside `embed`, as whole processes, and then with nothing to do."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def timed(*arguments):
    started = time.perf_counter()
    command = [sys.executable, "-m", "tensorkiln", *map(str, arguments), "--json"]
    result = json.loads(subprocess.check_output(command))
    return time.perf_counter() - started, result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        entry = {"model": arguments.model, "prompts": str(arguments.prompts.absolute())}
        project = {"embeddings": {"train": entry | {"out": "cache"}}}
        Path(scratch, "tensorkiln.yaml").write_text(json.dumps(project))
        flags = ["--model", arguments.model, "--prompts", arguments.prompts]
        alone, counts = timed("embed", *flags, "--out", Path(scratch, "alone"))
        through, result = timed("backfill", "--project", scratch)
        for name, seconds, one in (
            ("embed", alone, counts),
            ("backfill", through, result["pipelines"]["train"]["counts"]),
        ):
            print(
                f"{name}: {seconds:.1f} s, of which encoding {one['encode_seconds']:.1f} s "
                f"({one['encoded']:,} prompts, {one['encoder']['path']} path)"
            )
        print(f"backfill with nothing to do: {timed('backfill', '--project', scratch)[0]:.1f} s")
        print(f"status: {timed('status', '--project', scratch)[0]:.1f} s")


if __name__ == "__main__":
    main()
