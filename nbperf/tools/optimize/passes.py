"""The passes. Each takes a traced module, which it may change, and the example inputs."""

from __future__ import annotations

import collections
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.fx.passes.shape_prop import ShapeProp
from torch.nn.utils import fusion

from nbperf._compat import autograd
from nbperf._compat import fx as torch_passes

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_RANDOM = re.compile(r"rand|dropout|bernoulli|multinomial|normal$|poisson|gumbel|rrelu|empty")


def _module(node: fx.Node) -> Any:
    """The layer that a node calls. One with hooks counts as none: they would be lost, or run too seldom."""
    owner = node.graph.owning_module
    layer = owner.get_submodule(str(node.target)) if node.op == "call_module" and owner is not None else None
    return None if layer is None or autograd.has_forward_hooks(layer) else layer


def _name(node: fx.Node) -> str:
    return "" if node.op not in ("call_function", "call_method") else getattr(node.target, "__name__", str(node.target))


def _mutates(node: fx.Node) -> bool:
    name = _name(node)
    by_name = name.endswith("_") and not name.endswith("__") and node.target not in (operator.and_, operator.or_)
    flagged = node.kwargs.get("inplace") or "out" in node.kwargs or getattr(_module(node), "inplace", False)
    return bool(by_name or flagged or node.target is operator.setitem)


def _has_effects(node: fx.Node) -> bool:
    hooked = node.op == "call_module" and _module(node) is None
    checks = _name(node).startswith("_assert")
    return _mutates(node) or checks or hooked or bool(_RANDOM.search(_name(node))) or node.is_impure()


def _overwritten(node: fx.Node) -> bool:
    """Whether something later writes into the node's result, or into what may be a view of it."""
    views = ("view", "reshape", "getitem", "transpose", "permute", "flatten", "squeeze", "unsqueeze", "t", "expand")
    return any(
        (_mutates(user) and (user.args[:1] == (node,) or user.kwargs.get("out") is node))
        or (_name(user) in views and _overwritten(user))
        for user in node.users
    )


def _bypass(module: fx.GraphModule, passes_through: Callable[[fx.Node], bool]) -> fx.GraphModule:
    for node in list(module.graph.nodes):
        if passes_through(node):
            node.replace_all_uses_with(node.all_input_nodes[0])
            module.graph.erase_node(node)
    return module


def remove_dropout(module: fx.GraphModule, inputs: Sequence[Any]) -> fx.GraphModule:
    def is_off(node: fx.Node) -> bool:
        training = node.kwargs.get("training", node.kwargs.get("train", node.args[2] if len(node.args) > 2 else True))
        return type(_module(node)) in _DROPOUTS or (
            getattr(torch.nn.functional, _name(node), None) is node.target
            and "dropout" in _name(node)
            and training is False
        )

    return _bypass(module, is_off)


def remove_identities(module: fx.GraphModule, inputs: Sequence[Any]) -> fx.GraphModule:
    return _bypass(module, lambda node: type(_module(node)) is nn.Identity)


def remove_dead_code(module: fx.GraphModule, inputs: Sequence[Any]) -> fx.GraphModule:
    module.graph.eliminate_dead_code(is_impure_node=_has_effects)
    return module


def fold_constants(module: fx.GraphModule, inputs: Sequence[Any]) -> fx.GraphModule:
    return torch_passes.fold_constants(module, lambda node: _has_effects(node) or _overwritten(node))


def share_subexpressions(module: fx.GraphModule, inputs: Sequence[Any]) -> fx.GraphModule:
    """Two equal calls differ if their input is overwritten between them, or if one's result is."""
    targets = {
        node.target
        for node in module.graph.nodes
        if _has_effects(node) or _overwritten(node) or any(map(_overwritten, node.all_input_nodes))
    }
    return torch_passes.share_subexpressions(module, targets)


def fold_batch_norm(module: fx.GraphModule, inputs: Sequence[Any]) -> fx.GraphModule:
    ShapeProp(module).propagate(*inputs)
    uses = collections.Counter(
        str(node.target).removesuffix(".weight").removesuffix(".bias") for node in module.graph.nodes
    )

    def folds(node: fx.Node) -> bool:
        norm, source = _module(node), node.all_input_nodes[0] if node.all_input_nodes else node
        layer = _module(source)
        if (
            type(norm) not in _NORMS
            or norm.running_mean is None
            or len(source.users) > 1
            or uses[str(source.target)] > 1
        ):
            return False
        # Batch norm scales dimension 1, which has to be the layer's channels.
        rank = len(source.meta["tensor_meta"].shape) if "tensor_meta" in source.meta else 0
        if type(layer) is nn.Linear and rank == 2 and norm.affine:
            fused: nn.Module = fusion.fuse_linear_bn_eval(layer, norm)
        elif (
            type(layer) in _CONVOLUTIONS or (type(layer) in _TRANSPOSED and layer.groups == 1)
        ) and rank == layer.weight.dim():
            fused = fusion.fuse_conv_bn_eval(layer, norm, transpose=layer.transposed)
        else:
            return False
        module.add_submodule(str(source.target), fused)
        return True

    return _bypass(module, folds)


class Pass(NamedTuple):
    name: str
    run: Callable[[fx.GraphModule, Sequence[Any]], fx.GraphModule]
    #: How it would change training, or "".
    in_training: str = ""


PASSES = (
    Pass("dead code", remove_dead_code),
    Pass("dropout", remove_dropout, "removing dropout stops it from regularising"),
    Pass("identities", remove_identities),
    Pass("constants", fold_constants, "folding constants freezes the weights that they come from"),
    Pass("common subexpressions", share_subexpressions),
    Pass("batch norm", fold_batch_norm, "folding batch norm puts its running statistics in place of each batch's"),
)
