"""What all modules' calls have in common, in one run and from one run to the next."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Hashable, MutableMapping
from typing import Any

import torch

from nbperf.speedups.recipes import Recipe
from nbperf.tools.fast.graph_store import GraphMemory
from nbperf.tools.fast.ledger import Ledger

_MOST_ENTRIES = 1024


@dataclasses.dataclass
class History:
    """It holds no model and no tensor. It decides only what is tried, and when: all is checked anew."""

    #: By a model's description.
    recipes: dict[Hashable, Recipe] = dataclasses.field(default_factory=dict)
    #: By a cell's source and a model's description.
    calls: dict[Hashable, int] = dataclasses.field(default_factory=dict)
    #: Whether 16-bit kernels have run in this process.
    kernels_loaded: bool = False

    def trim(self) -> None:
        tables: tuple[dict[Hashable, Any], ...] = self.recipes, self.calls
        for table in tables:
            for key in list(table)[:-_MOST_ENTRIES]:
                del table[key]


HISTORY = History()


@dataclasses.dataclass
class RunState:
    ledger: Ledger
    exact: bool
    #: The 16-bit type and whether TF32 is there, for a device.
    precisions: Callable[[torch.device], tuple[torch.dtype | None, bool]]
    #: The cell's text, where there is one.
    source: str
    history: History
    memory: GraphMemory = dataclasses.field(default_factory=GraphMemory)
    #: What has been seen of the loop: ``create_graph``, ``autograd.grad``, and dropout inside a recurrent layer.
    second_derivatives: bool = False
    picks_gradients: bool = False
    hidden_dropout: bool = False
    #: Whether a forward pass has used TF32 outside a graph, so that the next backward pass may too.
    backward_in_tf32: bool = False
    #: Why none of a module's calls may be rounded. Only a call with gradients shows that.
    at_edge: MutableMapping[torch.nn.Module, str] = dataclasses.field(default_factory=weakref.WeakKeyDictionary)
    #: What the backward pass that is running has started from.
    backward_roots: list[Any] = dataclasses.field(default_factory=list)
    #: Whether backward passes are to run on the GPU's own thread, as they would without fast.
    hands_over: bool = False
    #: Whether a module has been given more shapes than a short last batch explains.
    shapes_vary: bool = False
