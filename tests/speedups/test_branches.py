"""A graph with branches does what its operators do one after the other, however the branches are held up."""

import contextlib
import copy
import itertools
import weakref

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.nn import functional

from nbperf._compat import graph_streams, graphs
from nbperf.speedups.calls import Unfit
from nbperf.speedups.graphs import branches

#: Each gives the tensor that takes the place of its first argument.
OPERATIONS = {
    "new": lambda a, b: b.tanh(),
    "product": lambda a, b: (a @ b).sin(),
    "in place": lambda a, b: a.add_(b.cos()),
    "through a view": lambda a, b: (a[1:3].copy_(b[:2] * 0.5), a)[1],
    "alias": lambda a, b: b.t(),
    "copying reshape": lambda a, b: b.t().reshape(-1).view(64, 64),
    "out": lambda a, b: torch.mul(b.sin(), 2, out=a),
    "list": lambda a, b: (torch._foreach_add_([a], [b.sin()]), a)[1],
    "statistics": lambda a, b: (functional.batch_norm(b.sin(), *a.view(-1)[:128].chunk(2), training=True), a)[1] if a.is_contiguous() else a,
    "convolution": lambda a, b: functional.conv2d(b[None], a[None, None, :3, :3].sin(), padding=1)[0].tanh(),
    "spectrum": lambda a, b: torch.fft.rfft(b).abs()[:, :32].repeat(1, 2).sin(),
    "sum": lambda a, b: a - b.mean(0),
    "filled later": lambda a, b: torch.empty_like(a).copy_(b),
    "drawn": lambda a, b: torch.rand_like(a) + b,
}  # fmt: skip
PLACES = st.integers(0, 4)


@pytest.fixture
def device(graph_device):
    return torch.empty(0, device=graph_device).device


@contextlib.contextmanager
def held_up(stream):
    """On a GPU, each operator on that stream starts late. The tape has the worst order as it is."""
    forked = graph_streams.forked

    @contextlib.contextmanager
    def slowly(device):
        with forked(device) as launch:
            yield lambda index, after, work: launch(
                index,
                after,
                lambda: (device.type == "cuda" and index == stream and torch.cuda._sleep(10**5), work())[1],
            )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(graph_streams, "forked", slowly)
        yield


@settings(max_examples=80, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    program=st.lists(st.tuples(st.sampled_from(list(OPERATIONS)), PLACES, PLACES), min_size=8, max_size=30),
    slow=st.integers(0, graph_streams.COUNT - 1),
    mode=st.sampled_from([torch.no_grad, torch.inference_mode]),
)
def test_any_program_gives_the_results_that_it_gives_in_order(device, program, slow, mode):
    def run(first):
        with mode():
            tensors = [first, *(first * index for index in range(1, 5))]
            for name, a, b in program:
                tensors[a] = OPERATIONS[name](tensors[a], tensors[b])
        return [first, *tensors]

    start = torch.randn(64, 64, device=device)
    fixed = torch.zeros_like(start)
    torch.manual_seed(0)
    expected = run(start.clone())
    with held_up(slow):
        replay, found = graphs.record(device, branches.branching(device)(lambda: run(fixed)), graphs.new_pool())
    fixed.copy_(start)
    torch.manual_seed(0)
    with mode():
        replay()
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.fixture
def launches(monkeypatch):
    """Each operator's stream, and the operators that it waits for."""
    found, numbers = [], itertools.count()

    def launch(stream, after, work):
        found.append((stream, sorted(after)))
        return work(), next(numbers)

    monkeypatch.setattr(graph_streams, "forked", lambda device: contextlib.nullcontext(launch))
    return found


def test_independent_operators_get_streams_of_their_own_and_a_chain_stays_on_one(launches):
    x = torch.ones(3, 3)
    with branches.branching(x.device):
        x.sin().t().exp() + x.cos().exp()
    first, second, third, fourth, last = launches
    assert first == second and third == fourth == (last[0], []) and first[0] != third[0] and last[1] == [1]


def test_an_operator_that_is_not_known_runs_alone(launches):
    x = torch.ones(3)
    with branches.branching(x.device):
        x.sin(), x.cos(), torch.special.bessel_j0(x).logcumsumexp(0), x.tan(), x.exp()
    streams = [stream for stream, _ in launches]
    assert launches[3] == (0, [0, 1, 2]) and launches[4:] == [(0, []), (streams[2], [3])]


@pytest.mark.parametrize(("most_bytes", "is_kept"), [(10**6, True), (100, False)])
def test_memory_that_another_branch_reads_is_kept_up_to_a_bound(launches, monkeypatch, most_bytes, is_kept):
    monkeypatch.setattr(branches, "MOST_HELD_BYTES", most_bytes)
    x = torch.ones(100)
    with branches.branching(x.device):
        shared = x.sin()
        own = shared.exp()
        shared, own = (
            weakref.ref(shared.untyped_storage()),
            [weakref.ref(own.untyped_storage()), own.cos(), shared.cos()],
        )
        x.tan()
        assert (shared() is not None) is is_kept and own[0]() is None
    assert shared() is None


@pytest.mark.parametrize("run", [lambda x: x.to_sparse() * 2, copy.copy])
def test_memory_that_cannot_be_followed_rules_branches_out(launches, run):
    x = torch.eye(2)
    with pytest.raises(Unfit), branches.branching(x.device), contextlib.suppress(Exception):
        run(x)


def test_zeros_without_memory_do_not(launches):
    x = torch.tensor([1.0, -2.0], requires_grad=True)
    with branches.branching(x.device):
        (slope,) = torch.autograd.grad((x.abs() * x).sum(), x, create_graph=True)
        slope.sum().backward()
    assert x.grad.tolist() == [2, -2] and len({stream for stream, _ in launches}) > 1
