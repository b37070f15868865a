"""How often exports lose more than alpha. The last line of the output is one JSON object.

\b
One setting:    --scores FILE.npz --backbones A,B --images N --draws K [--path NAME]
All of them:    --table FOLDER_OF_SCORES
From photos:    --photos FOLDER --path NAME
Write scores:   --write FILE.npz --backbone SPEC... --data DATA
"""

import json
from pathlib import Path
from statistics import fmean, geometric_mean

import click

from benchmarks.promise.paths import PATHS
from benchmarks.promise.photos import PHOTO_PATHS, exports
from benchmarks.promise.settings import TABLE, Setting, measure, summary
from benchmarks.promise.writing import write_scores
from offramp_export.options import Options

_FOLDER = click.Path(exists=True, file_okay=False)


def run_table(folder: str, draws: int, seed: int) -> dict[str, float]:
    """Print a line for each setting. The totals are over those that have a time to beat."""
    results = {}
    for setting in TABLE:
        in_folder = setting._replace(scores=setting.scores and str(Path(folder, setting.scores)))
        results[setting] = measure(in_folder, draws, seed)
        print(json.dumps(setting._asdict() | results[setting]), flush=True)
    timed = [(result, each.to_beat) for each, result in results.items() if each.to_beat]
    return {
        "over_alpha": fmean(result["over_alpha"] for result, _ in timed),
        "time_ratio": geometric_mean(result["mean_ms"] / to_beat for result, to_beat in timed),
    }


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--scores", type=click.Path(exists=True, dir_okay=False))
@click.option("--backbones", default="", help="Their names, or the starts of them.  [default: all]")
@click.option("--images", type=click.IntRange(10), default=1000, help="That an export is given.")
@click.option("--draws", type=click.IntRange(1), default=200)
@click.option("--alpha", type=click.FloatRange(0, 1, True, True), default=Options.alpha)
@click.option("--path", type=click.Choice([*PATHS, *PHOTO_PATHS]), default="plain")
@click.option("--seed", type=click.IntRange(0), default=0)
@click.option("--table", type=_FOLDER)
@click.option("--photos", type=_FOLDER, help="Class folders, with 1,500 images or more in all.")
@click.option("--work", type=Path, default=Path("build/benchmarks"))
@click.option("--write", type=Path)
@click.option("--backbone", "specs", multiple=True, help="The strongest one last.")
@click.option("--preprocess", help="As for `offramp export`.")
@click.option("--data")
def main(
    scores: str | None, backbones: str, images: int, draws: int, alpha: float, path: str, seed: int,
    table: str | None, photos: str | None, work: Path,
    write: Path | None, specs: tuple[str, ...], preprocess: str | None, data: str | None,
) -> None:  # fmt: skip
    if write and specs and data:
        write_scores(write, specs, data, Options(alpha=alpha, preprocess=preprocess, device="cpu"))
    elif table:
        print(json.dumps(run_table(table, draws, seed)))
    elif scores and path in PATHS:
        print(json.dumps(measure(Setting(scores, images, backbones, path, alpha), draws, seed)))
    elif photos and path in PHOTO_PATHS:
        results = list(exports(photos, path, draws, seed, work))
        print(json.dumps(summary(results, PHOTO_PATHS[path].alpha)))
    else:
        raise click.UsageError(
            f"Give one of the forms that --help shows. The paths {', '.join(PHOTO_PATHS)} go with "
            "--photos, and the others with --scores."
        )


if __name__ == "__main__":
    main()
