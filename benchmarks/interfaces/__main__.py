from pathlib import Path

import click

from benchmarks.cases import Workshop, workshop_options
from benchmarks.interfaces import commands, deployed, in_process
from benchmarks.interfaces.fixtures import Fixtures
from offramp.terminal import print_table

PARTS = {
    "export": commands.exporting,
    "predict": in_process.predict,
    "predict-many": in_process.predict_many,
    "limits": in_process.limits,
    "start-up": commands.start_up,
    "folders": commands.folders,
    "packed": deployed.packed,
    "server": deployed.server,
}


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@workshop_options
def main(parts: tuple[str, ...], work: Path, **data: str | None) -> None:
    """Time each interface in turn with its peers, for MobileNetV4 and ResNet-50 on the CPU."""
    shop, rows = Workshop(work, data), []
    fixtures = Fixtures(shop)
    for part in parts or PARTS:
        for title, times in PARTS[part](fixtures):
            shop.results.put(title, 0, times)
            ours = times.pop("Offramp")
            peers = (f"{name} {theirs[0] / ours[0]:.2f}×" for name, theirs in times.items())
            rows.append([title, " / ".join(f"{each:.2f}" for each in ours), ", ".join(peers)])
    print_table(["", "ms: mean / median / 99%", "times as fast as"], rows)


if __name__ == "__main__":
    main()
