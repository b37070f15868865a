from itertools import groupby
from pathlib import Path

import click

from benchmarks import headline
from benchmarks.cases import Workshop, split_option, workshop_options
from benchmarks.paper.experiments import PARTS, Default
from benchmarks.paper.report import write_report
from benchmarks.paper.runs import Run, measure


def run_papers_method(shop: Workshop, runs: list[Run], seed: int) -> None:
    """Runs of one case share its job. Times differ little between splits, so one is timed."""
    for case, together in groupby(
        sorted(runs, key=lambda run: str(run.case)), lambda run: run.case
    ):
        with shop.open(case, seed, f"paper-{case.backbone}", method="paper") as (job, test):
            pictures = job.networks.pixels.read(test)
            for run in together:
                shop.results.put(
                    run.name, seed, measure(run, job, pictures, run.timed and not seed)
                )


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice([*PARTS, "report"]))
@click.option(
    "--method",
    "methods",
    multiple=True,
    type=click.Choice(["paper", "auto"]),
    default=["paper", "auto"],
)
@click.option("--out", type=Path, default=Path("build/paper"), help="For the page and its plots.")
@split_option
@workshop_options
def main(
    parts: tuple[str, ...],
    methods: tuple[str, ...],
    out: Path,
    seeds: tuple[int, ...],
    work: Path,
    **data: str | None,
) -> None:
    """Measure what the work folder does not hold yet, and write the tables and figures."""
    shop = Workshop(work, data)
    wanted = dict.fromkeys(run for part in parts or PARTS for run in PARTS.get(part, ()))
    for seed in seeds:
        due = [
            run for run in wanted if data[run.case.data] and not shop.results.get(run.name, seed)
        ]
        if "paper" in methods:
            run_papers_method(shop, [run for run in due if isinstance(run, Run)], seed)
        for run in due:
            if "auto" in methods and isinstance(run, Default):
                headline.measure(shop, run.name, run.case, seed)
    print(f"Wrote {write_report(shop.results, out)}.")


if __name__ == "__main__":
    main()
