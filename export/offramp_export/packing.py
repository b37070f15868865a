"""`offramp pack`: write a model as one ONNX file, once that is seen to answer as the chain does."""

import logging
import os
from contextlib import suppress
from pathlib import Path

import click
import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from offramp.cascade import stages_to_run
from offramp.devices.choosing import choose_device
from offramp.devices.executors import IMAGE, SCORES
from offramp.devices.sessions import open_session
from offramp.errors import ModelError, UsageError
from offramp.files import naming_the_disk, writing
from offramp.format.folder import read_folder
from offramp.format.metadata import known_image
from offramp.help import EVERYDAY, command, heading
from offramp.model import Model, load_for_one_job
from offramp.options import model_argument
from offramp.predictions import softmax
from offramp_export.graph.building import Builder
from offramp_export.graph.walking import serialised
from offramp_export.write.packed_graph import PRODUCER, THRESHOLDS, packed_graph
from offramp_export.write.stages import with_weights

logger = logging.getLogger(__name__)


@command("pack", "offramp pack model --out model.onnx")
@model_argument
@heading(EVERYDAY)
@click.option("--out", required=True, metavar="FILE.onnx", help="The file to write.")
def pack_command(model: str, out: str) -> None:
    """Write the model in the folder MODEL as one ONNX file.

    ONNX Runtime runs that file without Offramp, in any language. It takes one image at a time.
    """
    path = pack(model, out)
    logger.info("Wrote %s (%.1f MB).", path, path.stat().st_size / 1e6)


def pack(model: str | os.PathLike[str], out: str | os.PathLike[str], device: str = "cpu") -> Path:
    """Write the model folder as the file `out`. To check it, the folder is run on `device`."""
    target = Path(out).resolve()
    _check_target(target)
    chain = load_for_one_job(model, device)
    stages, graphs = read_folder(chain.folder)
    if len(graphs[0].weights) > onnx.checker.MAXIMUM_PROTOBUF:
        raise ModelError(f"{model} is over the 2 GB that one ONNX file holds. Deploy the folder.")
    packed = serialised(packed_graph([with_weights(graph) for graph in graphs], stages))
    _check_against_chain(packed, chain)

    _check_target(target)  # again, as some time has passed
    with naming_the_disk(target, "--out"):
        target.parent.mkdir(parents=True, exist_ok=True)
        with writing(target) as draft:
            draft.write_bytes(packed)
    return target


def _check_target(target: Path) -> None:
    """Refuse to replace anything but an empty file or a packed one."""
    if not target.exists():
        return
    if target.is_file() and target.stat().st_size <= onnx.checker.MAXIMUM_PROTOBUF:
        content = target.read_bytes()
        with suppress(DecodeError):
            if not content or onnx.load_from_string(content).producer_name == PRODUCER:
                return
    raise UsageError(
        f"{target} exists and is not a packed Offramp model, so it is left alone. "
        "Choose another --out."
    )


def _check_against_chain(content: bytes, chain: Model) -> None:
    """Steer the known image to every exit in turn, by feeding the file its thresholds."""
    image = known_image(chain.recipe.size)
    expected = [output.scores for output in chain.every_stage([chain.recipe.read(image)])]
    packed = ir.from_proto(onnx.load_from_string(content))
    graph, names = Builder(packed), [*(str(each.name) for each in packed.graph.outputs), SCORES]
    probe = graph.model([*graph.source_inputs, graph[THRESHOLDS]], [graph[x] for x in names])
    try:
        session = open_session(serialised(probe), choose_device("cpu", chain.device.threads))
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise ModelError(f"ONNX Runtime cannot open {chain.folder} as one file: {error}") from error

    for index, _, _ in stages_to_run(chain.stages):
        stage = chain.stages[index]
        thresholds = np.where(np.arange(len(expected)) < index, np.inf, -np.inf).astype(np.float32)
        feeds = {IMAGE: image[np.newaxis], THRESHOLDS: thresholds}
        label, probabilities, exit, scores = session.run(None, feeds)
        if not (
            np.sqrt(np.mean((scores - expected[index]) ** 2)) <= stage.known_tolerance
            and np.allclose(probabilities, softmax(scores, stage.temperature), atol=1e-4)
            and (label.item(), exit.item())
            == (np.add(scores, stage.leans or 0).argmax(), stage.stage)
        ):
            raise ModelError(
                f"As one file, {chain.folder} answers differently at exit {stage.stage}, so "
                "nothing was written. Try another ONNX Runtime version, or deploy the folder."
            )
