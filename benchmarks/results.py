"""Measurements, kept one to a file, so that a long benchmark can be stopped and go on later."""

import json
from pathlib import Path
from typing import Any

from offramp.files import writing

Result = dict[str, Any]


class Results:
    def __init__(self, work: Path) -> None:
        self._folder = work / "results"
        self._folder.mkdir(parents=True, exist_ok=True)

    def get(self, name: str, split: int) -> Result | None:
        path = self._folder / f"{name}.{split}.json"
        return json.loads(path.read_text()) if path.exists() else None

    def of_every_split(self, name: str) -> list[Result]:
        return [json.loads(x.read_text()) for x in sorted(self._folder.glob(f"{name}.*.json"))]

    def put(self, name: str, split: int, result: Result) -> None:
        print(json.dumps({"case": name, "split": split, **result}), flush=True)
        with writing(self._folder / f"{name}.{split}.json") as scratch:
            scratch.write_text(json.dumps(result))
