"""A file of finished runs, one JSON object a line, so that a long table can be made in parts."""

import json


def select(runs, **wanted):
    return [run for run in runs if all(run.get(key) == value for key, value in wanted.items())]


class Runs:
    def __init__(self, path):
        self._path = path
        lines = path.read_text().splitlines() if path and path.exists() else []
        self._runs = [json.loads(line) for line in lines]

    def select(self, **wanted):
        return select(self._runs, **wanted)

    def add(self, run):
        self._runs.append(run)
        print(json.dumps(run), flush=True)
        if self._path:
            with self._path.open("a") as file:
                print(json.dumps(run), file=file)
