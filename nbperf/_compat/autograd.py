"""The parts of autograd, tensors and loaders that have no public name."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.utils import _pytree
from torch.utils.data import dataloader

#: Both ``backward`` and ``grad`` go through this call, however the user imported them.
RUN_BACKWARD = (torch.autograd, "_engine_run_backward")
LoaderIterator: Any = dataloader._BaseDataLoaderIter
NEEDS_GRAD = operator.attrgetter("requires_grad")
#: A tensor's tables of hooks, each ``None`` until its first hook.
HOOKS = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")


def keeps_graph(arguments: tuple[Any, ...]) -> bool:
    """Whether a call of ``RUN_BACKWARD`` with these arguments retains the graph."""
    return any(arguments[2:3])


def loader_parts(iterator: Any) -> tuple[Any, ...]:
    """The data set, the sampler and the collate function that a loader's iterator works from."""
    return tuple(vars(iterator).get(name) for name in ("_dataset", "_index_sampler", "_collate_fn"))


def loader_of(iterator: Any) -> dataloader.DataLoader[Any]:
    """A loader like the one that made an iterator, which keeps no reference to it."""
    dataset, sampler, collate = loader_parts(iterator)
    batching = {"batch_sampler": sampler} if iterator._auto_collation else {"batch_size": None, "sampler": sampler}
    if isinstance(dataset, torch.utils.data.IterableDataset):
        batching = {"batch_size": getattr(sampler, "batch_size", None), "drop_last": iterator._drop_last}
    options = {"num_workers": iterator._num_workers, "pin_memory": iterator._pin_memory, **batching}
    start_worker = vars(iterator).get("_worker_init_fn")
    return dataloader.DataLoader(dataset, collate_fn=collate, worker_init_fn=start_worker, **options)


def next_sequence_nr() -> int:
    """The number that this thread's next autograd node will get."""
    return int(torch.autograd._get_sequence_nr())


def running_node() -> Any:
    """The node whose backward is running, or ``None`` outside backward."""
    return torch._C._current_autograd_node()


def on_gradient(tensor: torch.Tensor, function: Callable[..., None], *first: Any) -> None:
    """Call it with these arguments and the gradient. Saving the tensor meanwhile brings no warning of a lost hook."""
    tensor.register_hook(torch.utils.hooks.unserializable_hook(functools.partial(function, *first)))


def kind_of(node: Any) -> str:
    """An autograd node's name without its ending, such as ``LogSoftmax``."""
    return str(node.name().partition("Backward")[0])


def operator_of(node: Any) -> str:
    """The same as its operator is written, such as ``log_softmax``."""
    return _in_lower_case(kind_of(node))


@functools.lru_cache(maxsize=1024)
def _in_lower_case(kind: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", kind).lower()


def exponent_of(node: Any) -> object:
    """That of a power's node, if it is a number."""
    return node._saved_exponent if node.name() == "PowBackward0" else None


def running_sequence_nr() -> int | None:
    node = running_node()
    return None if node is None else int(node._sequence_nr())


def is_used_up(node: Any) -> bool:
    """Whether a backward pass has freed what an autograd node had saved, so that another one would fail there."""
    try:
        for name in dir(node):
            if name.startswith("_saved_"):
                getattr(node, name)
    except RuntimeError:
        return True
    return False


def tensor_hooks(tensor: torch.Tensor) -> list[dict[int, Any]]:
    hooks = (tensor._backward_hooks, getattr(tensor, "_post_accumulate_grad_hooks", None))
    return [each for each in hooks if each is not None]


def global_module_hooks() -> list[dict[int, Any]]:
    """The tables of hooks that run for every module."""
    names = vars(torch.nn.modules.module)
    return [names[f"_global_{kind}_hooks"] for kind in ("forward_pre", "forward", "backward_pre", "backward")]


def has_backward_hooks(modules: Iterable[torch.nn.Module]) -> bool:
    """Those of ``register_backward_hook`` sit on torch's own nodes, where nothing shows them."""
    return bool(torch.nn.modules.module._global_backward_hooks) or any(each._backward_hooks for each in modules)


def has_forward_hooks(obj: object) -> bool:
    return isinstance(obj, torch.nn.Module) and bool(obj._forward_hooks or obj._forward_pre_hooks)


def tensors_in(value: object) -> list[torch.Tensor]:
    """The tensors inside nested tuples, lists, dicts and registered output classes."""
    return [leaf for leaf in _pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    return _pytree.tree_map_only(torch.Tensor, function, value)


def copy_all(targets: Sequence[Sequence[torch.Tensor]], sources: Sequence[Sequence[torch.Tensor]]) -> None:
    """With one kernel for each pair of lists."""
    for target, source in zip(targets, sources, strict=True):
        torch._foreach_copy_(list(target), list(source))


def squared_norms(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack([each.float() for each in torch._foreach_norm(tensors)]).square()


def times(tensors: list[torch.Tensor], factor: float) -> list[torch.Tensor]:
    return list(torch._foreach_mul(tensors, factor)) if tensors else []


def detached(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory without autograd. Works on a lazy module's parameters, which refuse most calls."""
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.data


def is_wrapper_subclass(tensor: torch.Tensor) -> bool:
    """Whether a tensor keeps its values in other tensors, as DTensor and quantised weights do."""
    return bool(torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python))


def flatten(value: object, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], Any]:
    return _pytree.tree_flatten(value, is_leaf)


def unflatten(leaves: list[Any], structure: Any) -> Any:
    return _pytree.tree_unflatten(leaves, structure)


def memory_of(tensor: torch.Tensor) -> int:
    """The same for all views of one tensor."""
    return tensor.untyped_storage().data_ptr()


def dense_memory_of(tensor: torch.Tensor) -> int:
    """As ``memory_of``, and 0 for a tensor that has no one block of memory."""
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or is_wrapper_subclass(tensor))
    return memory_of(tensor) if is_dense else 0


def version(tensor: torch.Tensor) -> int:
    """How often a tensor has been changed in place. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else int(tensor._version)
