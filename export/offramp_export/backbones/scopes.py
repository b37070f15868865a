"""Name a graph's tensors after the PyTorch modules that they end, such as `layer3.1`."""

import ast
from contextlib import suppress

import onnx_ir as ir

_DYNAMO_SCOPES = "pkg.torch.onnx.name_scopes"


def layer_names(graph: ir.Graph) -> dict[str, str | None]:
    """Every name that a tensor goes by, in the graph's order, and each tensor's shortest first."""
    scopes = {node: _scopes_of(node) for node in graph if node.op_type != "Constant"}
    last_in = {scope: node for node, own in scopes.items() for scope in own}
    names: dict[str, str | None] = {}
    for node, own in scopes.items():
        ended = [scope for scope in own if last_in[scope] is node]
        # A numbered module is a block, and says more than its stage or its last activation.
        blocks = [scope for scope in ended[::-1] if scope.rpartition(".")[2].isdecimal()]
        leaf = (node.name or "").rpartition("/")[2]
        inner = [".".join([*own[-1:], leaf])] if own or leaf != node.name else []
        tensor = node.outputs[0].name
        for name in filter(None, (*blocks, *ended, *inner)):
            names.setdefault(name, tensor)
        names |= dict.fromkeys(filter(None, (tensor, node.name)), tensor)
    return names


def _scopes_of(node: ir.Node) -> list[str]:
    """The full names of the modules around a node, from the outermost in."""
    if listed := node.metadata_props.get(_DYNAMO_SCOPES):
        with suppress(ValueError, SyntaxError):
            return [str(scope) for scope in ast.literal_eval(listed)[1:-1]]
    if not (node.name or "").startswith("/"):
        return []
    scopes: list[str] = []
    own = ""
    for part in (node.name or "").split("/")[1:-1]:
        # In /layer3/layer3.1/act3, a member of a sequence repeats the sequence's name.
        step = part.removeprefix(f"{own}.") if own else part
        scopes.append(".".join([*scopes[-1:], step]))
        own = part
    return scopes
