import json

import pytest
import torch
from support import DATA, MLP, STEP, codes, finding, flat, loop
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import nbperf
from nbperf._compat.flags import HAS_NEW_TF32_API
from nbperf.trace.kernels import uses_tensor_cores

pytestmark = pytest.mark.usefixtures("kept_flags")


def test_every_operator_has_its_layer_shape_dtype_and_verdict(notebook):
    notebook.run(MLP)
    report = notebook.magic(
        "tc_check", "with torch.autocast('cpu'): out = model(x)\n(out.float() @ out.float().T).sum().backward()"
    )
    assert [
        (op.module, op.op, op.backward, op.shapes, op.dtype, op.flops, op.tensor_cores)
        for op in report.ops
        if op.module
    ] == [
        ("0", "addmm", False, "8×16 @ 16×32", "bfloat16", 8192, True),
        ("4", "addmm", False, "8×32 @ 32×4", "bfloat16", 2048, True),
        ("4", "mm", True, "8×4 @ 4×32", "bfloat16", 2048, True),
        ("4", "mm", True, "4×8 @ 8×32", "bfloat16", 2048, True),
        ("0", "mm", True, "32×8 @ 8×16", "bfloat16", 8192, True),
    ]
    loose = [op for op in report.ops if not op.module]
    assert sum(op.calls for op in loose) == 3 and all(
        op.where.startswith("line 3:") and op.tensor_cores is False for op in loose
    )
    assert {op.evidence for op in report.ops} == {"predicted"} and "A100 is assumed" in flat(report)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv1d(4, 6, 3, stride=2), (2, 4, 17)),
        (nn.Conv2d(4, 6, (3, 2), padding=2, dilation=2), (2, 4, 9, 9)),
        (nn.Conv3d(2, 4, 3), (1, 2, 5, 5, 5)),
        (nn.ConvTranspose2d(4, 6, 4, 2, 1), (2, 4, 5, 5)),
        (nn.Linear(5, 7), (2, 3, 5)),
    ],
)
def test_flops_agree_with_torchs_counter(layer, shape):
    def step():
        layer(torch.ones(shape, requires_grad=True)).sum().backward()

    with FlopCounterMode(display=False) as counter:
        step()
    assert sum(op.flops for op in nbperf.tc_check(step).ops) == counter.get_total_flops()


@pytest.mark.parametrize("dropout", [0.0, 0.1], ids=["fused on the CPU", "plain products on the CPU"])
def test_attention_is_one_operator(dropout):
    q = torch.ones(2, 3, 10, 8, dtype=torch.bfloat16, requires_grad=True)
    report = nbperf.tc_check(
        lambda: nn.functional.scaled_dot_product_attention(q, q, q, dropout_p=dropout).sum().backward()
    )
    flops = 4 * 2 * 3 * 10 * 10 * 8
    assert [(op.op, op.dtype, op.flops, op.calls) for op in report.ops] == [
        ("attention", "bfloat16", flops, 1),
        ("attention_backward", "bfloat16", 2 * flops, 1),
    ]


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("layer", "flops"),
    [
        (nn.Linear(8, 6), 2 * 10 * 48),
        (nn.LSTM(8, 6), 2 * 10 * 24 * 14),
        (nn.GRU(8, 6), 2 * 10 * 18 * 14),
        (nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), 2 * 10 * (4 * 64 + 2 * 128) + 4 * 2 * 25 * 8),
    ],
)
def test_operators_that_arrive_whole_are_counted(context, layer, flops):
    with context():
        report = nbperf.tc_check(layer, torch.ones(2, 5, 8))
    assert sum(op.flops for op in report.ops) == flops, report


def test_a_long_loop_is_observed_briefly_and_compiled_code_stays_compiled(notebook):
    notebook.run(
        MLP
        + (
            "calls = []\nnbperf.compile(model, fullgraph=True, backend=lambda g, _: lambda *a: "
            "(calls.append(1), g(*a))[1])"
        )
    )
    report = notebook.magic("tc_check", loop(10))
    assert {op.calls for op in report.ops} == {3} and len(notebook["calls"]) == 7
    assert "first 3 steps" in flat(report) and "ran eagerly" in flat(report)


def test_checkpointed_and_second_models_keep_their_names(notebook):
    notebook.run(
        "from torch.utils.checkpoint import checkpoint\nbody, head = nn.Sequential(nn.Linear(4, 4)), nn.Linear(4, 2)"
    )
    report = notebook.magic(
        "tc_check", "head(checkpoint(body, torch.ones(3, 4), use_reentrant=False)).sum().backward()"
    )
    assert {(op.module, op.backward) for op in report.ops} == {
        (name, back) for name in ("body.0", "head") for back in (False, True)
    }


def test_tf32_is_advised_in_the_api_that_is_in_use(notebook):
    notebook.run(MLP)
    assert finding(notebook.magic("tc_check", STEP), "tf32-off").fix == 'torch.set_float32_matmul_precision("high")'
    if not HAS_NEW_TF32_API:
        return
    notebook.run("torch.backends.fp32_precision = 'ieee'")
    fix = finding(notebook.magic("tc_check", STEP), "tf32-off").fix
    assert "fp32_precision" in fix
    notebook.run(fix)
    assert codes(notebook.magic("tc_check", STEP)) == ["too-small"]


@pytest.mark.parametrize(
    ("layer", "dtype", "gpu", "expected"),
    [
        (nn.Linear(1024, 50257, device="meta"), torch.float16, "h100", ["misaligned"]),
        (nn.Linear(1024, 1000, device="meta"), torch.float16, "h100", []),
        (nn.Linear(1024, 50257, device="meta"), torch.float16, "GTX 1660 Ti", ["no-tensor-cores"]),
        (nn.Linear(1024, 1024, device="meta"), torch.bfloat16, "t4", ["bfloat16-unsupported"]),
        (nn.Linear(1024, 1024, device="meta"), torch.float32, "Tesla V100-SXM2-16GB", ["no-autocast"]),
        (nn.Conv1d(33, 33, 3, groups=33), torch.float16, "A100", ["depthwise"]),
        (nn.Conv2d(33, 512, 3).to(memory_format=torch.channels_last), torch.float16, "A100", ["misaligned"]),
        (nn.LayerNorm(1024), torch.float32, "A100", ["no-matmul"]),
    ],
)
def test_findings_for_a_card_from_meta_tensors_and_from_a_scan(layer, dtype, gpu, expected):
    layer = layer.to("meta", dtype)
    report = nbperf.tc_check(layer, torch.ones(33, 33, 1024, device="meta", dtype=dtype), gpu=gpu)
    assert codes(report) == codes(nbperf.tc_check(layer, gpu=gpu)) == expected


@pytest.mark.parametrize("line", ["parts['a b'] --gpu RTX 3090", "--gpu 'RTX 3090' model", "model --gpu rtx3090"])
def test_the_line_magic_scans_without_running(notebook, line):
    notebook.run(MLP + "parts = {'a b': model}")
    notebook.run(f"%tc_check {line} -q -o report")
    assert [op.module for op in notebook["report"].ops] == ["0", "4"] and notebook["report"].gpu == "RTX 3090"
    assert notebook["model"][1].num_batches_tracked == 0


@pytest.mark.parametrize(("line", "cause"), [("", "takes one model"), ("nothing", "not defined"), ("3", "not a int")])
def test_the_line_magic_names_its_misuse(notebook, line, cause):
    assert cause in str(notebook.attempt(f"%tc_check {line}").error_in_exec)


def test_verdicts_agree_with_the_h100s_counters():
    """A case's label is whether Nsight Compute counted Tensor Core operations in one of its kernels, under torch 2.11."""
    cases = [json.loads(line) for line in (DATA / "h100-counters.jsonl").read_text().splitlines()]
    labels = {kernel["name"]: kernel["tensor_cores"] for case in cases for kernel in case["kernels"]}
    assert [name for name, label in labels.items() if uses_tensor_cores(name) is not label] == []
    wrong = []
    for case in cases:
        names = {"torch": torch, "device": "meta"}
        exec(case["setup"], names)
        with torch.no_grad():
            report = nbperf.tc_check(exec, case["cell"], names, gpu="H100")
        if any(op.tensor_cores for op in report.ops) is not case["tensor_cores"]:
            wrong.append(case["id"])
    assert len(wrong) <= 0.04 * len(cases), wrong


@pytest.mark.parametrize(
    ("cell", "headline"),
    [
        ("model(x)\nraise KeyboardInterrupt", "Interrupted. Until then: Predicted"),
        ("raise KeyboardInterrupt", "Interrupted before any matrix operator ran."),
        ("model(x)\nraise ValueError", "The code raised an error. Until then: Predicted"),
    ],
)
def test_a_run_that_ends_early_says_so(notebook, cell, headline):
    notebook.run(MLP)
    with pytest.raises((KeyboardInterrupt, ValueError)):
        notebook.magic("tc_check", cell)
    assert notebook["report"].headline.startswith(headline)
