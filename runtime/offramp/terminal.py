"""Results for people to read, on standard output."""

import re
from collections.abc import Sequence
from itertools import accumulate

from offramp.cascade import stages_to_run
from offramp.format.metadata import MenuRow, StageInfo

# Control codes, direction overrides, and the stand-ins for a file name's undecodable bytes.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """The text, with whatever a terminal would obey spelt out."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Plain columns that never wrap or cut a name, so that they can be copied and piped."""
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths, strict=True)).rstrip())


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def print_model(stages: Sequence[StageInfo], with_speed: bool = True) -> None:
    first, origin = stages[0], stages[0].origin
    run = {index + 1 for index, *_ in stages_to_run(stages)}
    costs = accumulate(stage.milliseconds * (stage.stage in run) for stage in stages)
    mimics = origin.keeps_head and origin.classifier_accuracy is None
    measure = "Agreement with your classifier" if mimics else "Held-out accuracy"
    rows = [
        [
            str(stage.stage),
            stage.exit,
            stage.precision,
            _threshold(stage),
            percent(stage.share),
            percent(stage.accuracy),
            f"{cost:.2f}",
        ]
        for stage, cost in zip(stages, costs, strict=True)
    ]
    print_table(["", "exit", "precision", "threshold", "share", "accuracy", "ms to here"], rows)
    if origin.classifier_accuracy is not None:
        print(f"Your classifier's accuracy: {origin.classifier_accuracy:.2%}.")
    print(
        f"{measure}: {first.estimated_accuracy:.2%}, out of fold.\n"
        f"Estimated loss: {100 * first.estimated_loss:.2f} points against "
        f"{printable(origin.reference)}; alpha {first.alpha:g}, rule {printable(first.rule)}."
    )
    if first.loss_bound is None:
        print("Bound on the loss: none is stored. The rule `harms` gives one.")
    else:
        print(f"Bound on the loss: {100 * first.loss_bound:.2f} points, with 95% confidence.")
    if not mimics:
        _print_recalls(first)
    if first.rejects:
        print(f"Rejected, and counted as wrong: {first.estimated_rejected:.2%} of known images.")
    if origin.profile:
        print(f"Planned for {printable(origin.profile)}; `offramp bench` times it there.")
    if with_speed:
        print(
            f"Speed-up at export: {origin.backbone_milliseconds / origin.model_milliseconds:.1f}× "
            f"({origin.model_milliseconds:.2f} ms an image, against "
            f"{origin.backbone_milliseconds:.2f} for the reference's whole FP32 network; "
            f"{printable(origin.device)}, {origin.threads} thread{'s' * (origin.threads > 1)}, "
            f"batch {origin.batch_size})."
        )


def _print_recalls(stage: StageInfo) -> None:
    pairs = zip(stage.estimated_recalls, stage.classes, strict=False)
    if known := sorted((recall, name) for recall, name in pairs if recall is not None):
        macro = sum(recall for recall, _ in known) / len(known)
        weakest = ", ".join(f"{name} {recall:.1%}" for recall, name in known[:3])
        print(printable(f"Macro accuracy: {macro:.2%}. The weakest classes: {weakest}."))
    for floor in stage.floors:
        print(
            printable(f"Recall of {', '.join(floor.classes)}: at least {floor.recall:g} with 95% ")
            + f"confidence, and {floor.estimated_recall:.1%} here. That costs false alarms on "
            f"{floor.false_alarms:.1%} of the other images, "
            f"up from {floor.false_alarms_without:.1%}."
        )


def _threshold(stage: StageInfo) -> str:
    if stage.threshold is None:
        return "-" if stage.stage == stage.stage_count else "closed"
    return f"{stage.threshold:.3f}"


def print_menu(menu: Sequence[MenuRow]) -> None:
    rows = [
        [x.name, f"{x.accuracy:.2%}", f"{x.mean_milliseconds:.2f}", f"{x.worst_milliseconds:.2f}"]
        for x in menu
    ]
    print()
    print_table(["to choose from", "accuracy", "mean ms", "worst ms"], rows)
