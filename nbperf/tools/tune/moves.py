"""The tuning moves: one small function each, listed in ``MOVES`` in the order in which their set-up code runs."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import data

from nbperf._compat import compiler, dynamo, flags, graphs
from nbperf.observe import loaders, watch
from nbperf.observe.steps import StepKind
from nbperf.observe.usercode import is_user_file, locate
from nbperf.speedups import as_code
from nbperf.speedups.as_code import keywords
from nbperf.speedups.compiling import compile_code
from nbperf.speedups.optimizer import can_fuse
from nbperf.tools.tune.context import Context
from nbperf.tools.tune.edits import Keywords
from nbperf.tools.tune.program import Code, Draft, fresh_name
from nbperf.tools.tune.syntax import Unfit

GRAPH, FUSED, COMPILE, WORKERS = "CUDA graph", "fused optimizer", "compile", "loader workers"
_BUILT_INSIDE = "the model is built anew inside the code to time"
#: The loss scales to begin at, in turn, until the first steps do not overflow. From torch's own 2**16, a later
#: step often does, and a model that has skipped it stays measurably behind.
_SCALES = (2**12, 2**8, 2**4)
#: A step longer than this gains nothing from a graph, and is too slow for the checks before one.
_LONGEST_GRAPHED_S = 1.0
#: cuDNN's search takes seconds, and gains a few percent. A cell shorter than this cannot earn that back.
_SHORTEST_SEARCHED_S = 120.0
#: A step shorter than this may be faster on one thread, however many cores there are.
_TINY_STEP_S = 0.005
#: Workers are tried where loading takes this share of a step.
_LEAST_LOADING = 0.05
#: In a model with fewer layer calls, the loss is a real part of the step.
_FEW_LAYERS = 40


@dataclass(frozen=True)
class Move:
    name: str
    apply: Callable[[Draft], object] = lambda draft: None
    #: About the share of a step that it acts on. Moves are tried by this, those that compile last.
    stake: float = 0.0
    #: The precision that it computes in, if it lowers that.
    precision: str = ""
    #: Moves in one slot replace each other.
    slot: str = ""
    #: Its compile time as a multiple of the default mode's, or 0 if it compiles nothing.
    compile_cost: float = 0.0
    #: The least time that it takes, however small the model.
    least_s: float = 0.0
    needs: tuple[str, ...] = ()
    excludes: tuple[str, ...] = ()
    #: What to try instead, if this one's loss scale overflows.
    fallback: Move | None = None
    scales_loss: bool = False
    #: Kept wherever it trains the same, since this machine's times say nothing of its worth.
    untimed: bool = False
    #: Why it cannot be tried here.
    obstacle: str = ""


def _lines(*lines: str) -> Callable[[Draft], object]:
    return lambda draft: draft.setup.extend(line for line in lines if line not in draft.setup)


def _set(**fields: object) -> Callable[[Draft], object]:
    return lambda draft: vars(draft).update(fields)


def _step(**changes: Any) -> Callable[[Draft], object]:
    return lambda draft: setattr(draft, "step", dataclasses.replace(draft.step, **changes))


def _keywords(filename: str, edit: Keywords) -> Callable[[Draft], object]:
    return lambda draft: draft.keywords.append((filename, edit))


def _trainer(context: Context, values: dict[str, str]) -> Callable[[Draft], object]:
    assert context.framework is not None
    return _keywords("", Keywords(rf"\w*{context.framework.settings}", values))


def _all(*parts: Callable[[Draft], object]) -> Callable[[Draft], object]:
    return lambda draft: [part(draft) for part in parts]


def _cudnn_benchmark(context: Context) -> Callable[[Draft], object]:
    """Comes with the moves that change a convolution: cuDNN keeps its first choice for each."""
    if not (context.on_gpu and context.convolutions) or context.shapes_vary or torch.backends.cudnn.benchmark:
        return _lines()
    short = context.cell_s is not None and context.cell_s < _SHORTEST_SEARCHED_S
    if short or torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled():
        return _lines()
    return _lines(as_code.CUDNN_BENCHMARK)


def tf32(context: Context) -> Iterator[Move]:
    if (
        context.gpu
        and context.gpu.takes("tf32")
        and context.multiplies
        and not context.exact
        and not flags.tf32_allowed("matmul")
    ):
        yield Move("TF32", _lines(as_code.tf32(new_api=flags.uses_new_tf32_api())), 0.6, precision="float16")


def threads(context: Context) -> Iterator[Move]:
    now = torch.get_num_threads()
    if context.device.type == "cpu":
        # Whoever set that variable is sharing the cores with something.
        most = min(now, context.cores) if os.environ.get("OMP_NUM_THREADS") else context.cores
        for count in dict.fromkeys((most, max(1, min(now, context.cores) // 2), 1)):
            if count != now and (count > 1 or now < 4 or context.step_s < _TINY_STEP_S):
                name = f"{count} thread" + "s" * (count > 1)
                yield Move(
                    name, _lines(f"torch.set_num_threads({count})"), 0.9 if now > context.cores else 0.1, slot="threads"
                )


def autocast(context: Context) -> Iterator[Move]:
    if context.exact or context.profile.autocasts or not (context.in_float32 and context.multiplies):
        return
    if not (context.gpu.has_tensor_cores if context.gpu else context.device.type == "cpu" and flags.cpu_has_bfloat16()):
        return
    dtype = "bfloat16" if context.gpu is None or context.gpu.takes("bfloat16") else "float16"
    name, site, switch = f"{dtype} autocast", context.program.site, context.switch("precision", dtype)
    # In the model's own call, so that its outputs stay float32 and no other code is affected.
    harmed = {key for key, saturates in context.profile.saturates.items() if saturates}
    lines = [
        as_code.autocast_model(path, dtype) for path, each in context.named_models.items() if id(each) not in harmed
    ]
    inside = _all(_cudnn_benchmark(context), _lines(*lines))
    lowering = functools.partial(Move, stake=0.55, precision=dtype, untimed=context.other_card)
    scales = dtype == "float16" and context.profile.watcher.steps.kind > StepKind.CALL
    if harmed and (switch or not lines):
        yield Move(name, obstacle="a sigmoid would round to 1. Return the logits, and use BCEWithLogitsLoss")
    elif switch and context.framework and context.framework.keeps_float32_outputs:
        yield lowering(name, _all(_cudnn_benchmark(context), _trainer(context, switch)))
    elif not lines:
        yield Move(name, obstacle=_BUILT_INSIDE if context.new_models else "the model has no name in the notebook")
    elif not scales:
        yield lowering(name, inside)
    elif switch:
        yield lowering(name, _all(inside, _trainer(context, switch)))
    elif site is None or not site.backwards:
        yield Move(name, obstacle="float16 needs loss scaling, and the step is not written in the notebook")
    else:
        scaler, move = fresh_name("scaler", context.program.fresh_names()), None
        for scale in reversed(_SCALES):
            setup = _lines(as_code.grad_scaler(scaler, context.device.type, scale))
            # Only a fused optimizer skips an overflowed step without asking the host.
            apply = _all(inside, setup, _step(scaler=scaler))
            move = lowering(f"{name} with loss scaling", apply, needs=(FUSED,), fallback=move, scales_loss=True)
        yield from filter(None, [move])


def channels_last(context: Context) -> Iterator[Move]:
    ranks, models = context.convolutions - {3}, context.named_models
    weights = [each for model in models.values() for each in model.parameters() if each.dim() > 3]
    if len(ranks) == 1 and any(each.stride(1) != 1 for each in weights):
        lines = (as_code.channels_last(name, ranks) for name in models)
        yield Move(as_code.memory_format(ranks), _all(_cudnn_benchmark(context), _lines(*lines)), 0.5)


def _by_hand(context: Context, built: object, kind: str, argument: str) -> str:
    filename, line = context.profile.built.get(id(built), ("", 0))
    if filename and is_user_file(filename):
        return f"the {kind} is built in code that is not rewritten: add `{argument}` to `{locate(filename, line).text}`"
    return f"the {kind} is built out of the notebook's reach: give it `{argument}` there"


def fused(context: Context) -> Iterator[Move]:
    plain = [each for each in context.profile.optimizers if can_fuse(each) and not each.param_groups[0].get("fused")]
    stake, parts = min(0.95, context.share(watch.UPDATE)), []
    if not plain or context.profile.sparse or not context.profile.takes_fused:
        return
    for optimizer in plain:
        if place := context.built_at(optimizer):
            parts.append(_keywords(place[0], Keywords(type(optimizer).__name__, as_code.FUSED, place[1])))
        elif id(optimizer) not in context.profile.built and (name := context.name_of(optimizer)):
            parts.append(_lines(f"nbperf.fuse({name})"))
    if parts:
        yield Move(FUSED, _all(*parts), stake)
    elif type(plain[0]) is torch.optim.AdamW and (switch := context.switch("fused")):
        yield Move(FUSED, _trainer(context, switch), stake)
    else:
        yield Move(FUSED, obstacle=_by_hand(context, plain[0], "optimizer", "fused=True"))


def _loading(**options: str) -> Callable[[Draft], object]:
    return lambda draft: draft.loader.update(options)


def slices(context: Context) -> Iterator[Move]:
    loader = context.loader
    if loader is None or type(loaders.innermost_dataset(loader)) is not data.TensorDataset or context.workload.function:
        return
    simple = loader.collate_fn is data.default_collate and loader.batch_sampler is not None
    simple = simple and loaders.has_int_indices(loader)
    if simple and not context.framework and _can_rebuild(context) and not context.built_at(loader):
        kind = fresh_name("SlicingLoader", context.program.fresh_names())
        named = _lines(as_code.SLICING_LOADER.format(kind))
        options = _all(named, _loading(num_workers="0", persistent_workers="False"), _set(loader_class=kind))
        yield Move("sliced batches", options, context.share(watch.FETCH) + 0.01, slot="loader")


def _can_rebuild(context: Context) -> bool:
    loader = context.loader
    if loader is None or type(loader) is not data.DataLoader:
        return False
    return bool(context.built_at(loader) or (id(loader) not in context.profile.built and context.name_of(loader)))


def workers(context: Context) -> Iterator[Move]:
    loader, count, stake = context.loader, context.workers, context.share(watch.FETCH)
    if loader is None or stake < _LEAST_LOADING or loader.num_workers >= count or any(slices(context)):
        return
    if isinstance(loader.dataset, data.IterableDataset):
        yield Move(WORKERS, obstacle="each worker would replay the whole IterableDataset")
    elif why := context.profile.no_workers.get(id(loader)):
        yield Move(WORKERS, obstacle=why)
    elif local := loaders.unimportable(loader):
        method = loaders.start_method(loader)
        yield Move(
            WORKERS, obstacle=f"workers start by {method} here, and could not import `{local}`: move it to a .py file"
        )
    elif switch := context.switch("workers", count):
        yield Move(WORKERS, _trainer(context, switch), stake, slot="loader")
    elif _can_rebuild(context):
        yield Move(
            WORKERS,
            _all(_loading(**as_code.workers(count)), _set(loader_wrapper="nbperf.keep_workers")),
            stake,
            slot="loader",
        )
    else:
        yield Move(WORKERS, obstacle=_by_hand(context, loader, "loader", f"num_workers={count}"))


def pinning(context: Context) -> Iterator[Move]:
    if context.on_gpu and context.loader is not None and _can_rebuild(context):
        pin = _lines() if context.loader.pin_memory else _loading(**as_code.PINNED)
        yield Move("pinned, non-blocking copies", _all(pin, _set(unblock_copies=True)), 0.02)


def metrics(context: Context) -> Iterator[Move]:
    if context.device.type == graphs.DEVICE:
        yield Move("metrics on the device", _set(metrics_on_device=True), 0.03)


def graph(context: Context) -> Iterator[Move]:
    site = context.program.site
    if context.device.type != graphs.DEVICE or context.framework or context.step_s > _LONGEST_GRAPHED_S:
        return
    if site is None or site.hides_loop or context.profile.updates_by_closure:
        yield Move(GRAPH, obstacle="the step is not written in the notebook")
    elif context.new_models:
        yield Move(GRAPH, obstacle=_BUILT_INSIDE)
    elif context.shapes_vary:
        yield Move(
            GRAPH,
            obstacle=f"the batches came in {len(context.profile.shapes)} shapes, and each would need its own graph",
        )
    else:
        yield Move(
            GRAPH, _step(graph=True), 0.95 if context.launch_bound else 0.05, needs=(FUSED,) * context.profile.scales
        )


def _dynamic(context: Context) -> dict[str, object]:
    """Left to itself, torch answers one short batch with code for any size, which then runs the full batches too.

    That code is slower, and in torch 2.11 it can fail on convolutions in ``channels_last``. A loop that cuts its own
    batches may end on a short one as well.
    """
    if context.shapes_vary:
        return {"dynamic": True}
    cuts_its_own = context.loader is None and context.steps > 1 and context.convolutions
    return {"dynamic": False} if context.has_short_batch or cuts_its_own else {}


def compiling(context: Context) -> Iterator[Move]:
    models, site = context.named_models, context.program.site
    if any(map(dynamo.is_compiled, context.models)) or context.device.type not in ("cpu", "cuda"):
        return

    shapes = _dynamic(context)

    def in_place(name: str, options: dict[str, object], cost: float, stake: float, **more: Any) -> Iterator[Move]:
        calls = [compile_code(path, model, options | shapes) for path, model in models.items()]
        if calls:
            lines = _lines(*(each.removeprefix("import nbperf; ") for each in calls))
            yield Move(name, lines, stake, slot=COMPILE, compile_cost=cost, **more)

    def in_mode(mode: str, cost: float, stake: float, **more: Any) -> Iterator[Move]:
        name = COMPILE + f", {mode}" * bool(mode)
        if switch := context.switch("compile", mode or "default"):
            yield Move(name, _trainer(context, switch), stake, slot=COMPILE, compile_cost=cost, **more)
        else:
            yield from in_place(name, {"mode": mode} if mode else {}, cost, stake, **more)

    yield from in_mode("", 1.0, 0.9)
    # A model that computes its own loss has that compiled already.
    if (
        site
        and site.backwards
        and not (site.hides_step or context.framework)
        and context.profile.layer_calls < _FEW_LAYERS
    ):
        decorator = "torch.compile" + f"({keywords(shapes)})" * bool(shapes)
        yield Move(f"{COMPILE}, with the loss", _step(compiler=decorator), 0.8, slot=COMPILE, compile_cost=1.0)
    if context.on_gpu and not context.shapes_vary:
        yield from in_mode("reduce-overhead", 0.7, 0.7, excludes=(GRAPH,))
    # Inductor decides on padding by timing it unfused, and so leaves the product for a weight's gradient as it is.
    # This comes before the plain compile, since a model with such a layer seldom leaves time for two.
    if context.gpu and context.gpu.has_tensor_cores and context.has_odd_product and not context.framework:
        yield from in_place(f"{COMPILE}, with padded products", {"options": {"force_shape_pad": True}}, 1.0, 0.95)
    if context.on_gpu and context.multiplies and "max-autotune-no-cudagraphs" in compiler.modes():
        yield from in_mode("max-autotune-no-cudagraphs", 10.0, 0.1, least_s=200.0)


MOVES: tuple[Callable[[Context], Iterator[Move]], ...] = (
    tf32, threads, autocast, channels_last, fused, slices, workers, pinning, metrics, graph, compiling,
)  # fmt: skip


def _write_loader(context: Context, draft: Draft) -> None:
    loader = context.loader
    assert loader is not None
    if place := context.built_at(loader):
        draft.keywords.append((place[0], Keywords("DataLoader", draft.loader, place[1], draft.loader_wrapper)))
        return
    name = context.name_of(loader)
    if context.workload.function is not None:  # The function has its own name for the loader.
        values = {**draft.loader, **({"prefetch_factor": "2"} if "num_workers" in draft.loader else {})}
        draft.setup += (f"{name}.{option} = {value}" for option, value in values.items())
        return
    own = {"batch_size": f"{name}.batch_size", "sampler": f"{name}.sampler", "drop_last": repr(loader.drop_last)}
    if loader.batch_size is None and loader.batch_sampler is not None:
        own = {"batch_sampler": f"{name}.batch_sampler"}
    if isinstance(loader.dataset, data.IterableDataset):
        del own["sampler"]
    own |= {
        option: repr(getattr(loader, option))
        for option in ("num_workers", "pin_memory", "persistent_workers", "timeout")
    }
    kept = ["worker_init_fn", "generator", "multiprocessing_context"] + ["collate_fn"] * (
        loader.collate_fn is not data.default_collate
    )
    own |= {option: f"{name}.{option}" for option in kept if getattr(loader, option) is not None}
    options = [f"{option}={value}" for option, value in (own | draft.loader).items() if value not in ("False", "0")]
    arguments = "".join(f"    {each},\n" for each in [f"{name}.dataset", *options])
    draft.setup.append(f"{name} = {draft.loader_class}(\n{arguments})")
    if draft.loader_wrapper:
        draft.setup.append(f"{draft.loader_wrapper}({name})")


def write(context: Context, recipe: Sequence[Move]) -> Code:
    """The code for a recipe, whose moves are in the order of ``MOVES``. Raises ``Unfit``."""
    draft = Draft()
    for move in recipe:
        move.apply(draft)
    if draft.loader:
        _write_loader(context, draft)
    return context.program.write(draft)


def offered(context: Context) -> list[Move]:
    """Without the moves that would leave the code as it is."""
    found = []
    for move in (move for offer in MOVES for move in offer(context)):
        try:
            if move.obstacle or write(context, [move]) != context.program.unchanged:
                found.append(move)
        except Unfit as why:
            found.append(dataclasses.replace(move, obstacle=str(why)))
    return found
