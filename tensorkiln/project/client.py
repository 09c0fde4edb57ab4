"""Asking the project's own web server, through its GraphQL API."""

import http.client
import json
import urllib.request

from tensorkiln.core.files.records import Json

HOST = "127.0.0.1"
_ENDED_RUNS = """{
  runsOrError(filter: {statuses: [SUCCESS, FAILURE, CANCELED]}, limit: 20) {
    ... on Runs { results { runId jobName status } }
  }
}"""
_FAILURES = """query($run: ID!) {
  logsForRun(runId: $run) { ... on EventConnection { events {
    ... on ExecutionStepFailureEvent { failureMetadata { description } }
  } } }
}"""
_RELOAD = (
    'mutation { reloadRepositoryLocation(repositoryLocationName: "tensorkiln") { __typename } }'
)


def ended_runs(port: int) -> dict[str, Json] | None:
    """The latest, by id. None while the server does not answer."""
    runs = (_ask(port, _ENDED_RUNS).get("runsOrError") or {}).get("results")
    return None if runs is None else {run["runId"]: run for run in runs}


def failures(port: int, run_id: str) -> list[str]:
    """What its steps said of their failure. A crash says nothing."""
    events = (_ask(port, _FAILURES, run=run_id).get("logsForRun") or {}).get("events", [])
    said = ((event.get("failureMetadata") or {}).get("description") for event in events)
    return list(dict.fromkeys(filter(None, said)))


def reload(port: int) -> None:
    _ask(port, _RELOAD)


def _ask(port: int, query: str, **variables: str) -> Json:
    body = json.dumps({"query": query, "variables": variables}).encode()
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"http://{HOST}:{port}/graphql", body, headers)
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with without_proxy.open(request, timeout=120) as reply:
            return json.load(reply).get("data") or {}
    except (OSError, ValueError, http.client.HTTPException):
        return {}
