"""Training loops with a known delay in each phase, for tests and benchmarks alike.

Each delay is timed where it happens, so the truth holds on a busy machine too. With ``gpu`` a delay is a kernel
that spins, and the truth is the nominal time.
"""

COMMON = """
import collections, time, torch
from torch import nn
from torch.utils.data import DataLoader, Dataset
DELAYS = {{"data": 0.04 * {scale}, "forward": 0.02 * {scale}, "backward": 0.03 * {scale}, "optimizer": 0.01 * {scale}}}
STEPS, truth = {steps}, collections.Counter()
device = "cuda" if {gpu} else "cpu"
if {gpu}:
    torch.cuda._sleep(1000); torch.cuda.synchronize()
    start = time.perf_counter(); torch.cuda._sleep(400_000_000); torch.cuda.synchronize()
    cycles_a_second = 400_000_000 / (time.perf_counter() - start)
def delay(phase):
    start = time.perf_counter()
    torch.cuda._sleep(int(DELAYS[phase] * cycles_a_second)) if {gpu} else time.sleep(DELAYS[phase])
    truth[phase] += DELAYS[phase] if {gpu} else time.perf_counter() - start
class SlowBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, x): return x.clone()
    @staticmethod
    def backward(context, grad):
        delay("backward")
        return grad
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 1)
    def forward(self, x):
        delay("forward")
        return SlowBackward.apply(self.linear(x))
class SlowSGD(torch.optim.SGD):
    def step(self, closure=None):
        loss = super().step(closure)
        delay("optimizer")
        return loss
class Samples(Dataset):
    def __len__(self): return STEPS
    def __getitem__(self, index):
        delay("data")
        return {{"x": torch.ones(4)}}
"""
_PLAIN = "model = Net().to(device)\noptimizer = SlowSGD(model.parameters(), lr=0.01)\n"
_STEP = "optimizer.zero_grad(); model(batch.to(device)).sum().backward(); optimizer.step()"

#: Each loop's own set-up, and its cell.
LOOPS = {
    "loader": (_PLAIN, f"for sample in DataLoader(Samples()):\n    batch = sample['x']\n    {_STEP}"),
    "generator": (
        _PLAIN + "def batches():\n    yield from (Samples()[i]['x'] for i in range(STEPS))",
        f"for batch in batches():\n    {_STEP}",
    ),
    "slices in a function": (
        _PLAIN + f"def train(data):\n    for i in range(STEPS):\n        batch = data[i]['x'][None]\n        {_STEP}",
        "train(Samples())",
    ),
    "lightning": (
        """
import lightning
class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()
    def training_step(self, batch): return self.net(batch["x"]).sum()
    def configure_optimizers(self): return SlowSGD(self.parameters(), lr=0.01)
lit = Lit()
trainer = lightning.Trainer(
    max_epochs=1, accelerator=device, logger=False, enable_checkpointing=False, enable_progress_bar=False,
    enable_model_summary=False,
)
""",
        "trainer.fit(lit, DataLoader(Samples()))",
    ),
    "huggingface": (
        """
import tempfile
from transformers import Trainer, TrainingArguments
class WithLoss(Net):
    def forward(self, x): return {"loss": super().forward(x).sum()}
model = WithLoss().to(device)
arguments = TrainingArguments(
    tempfile.mkdtemp(), num_train_epochs=1, per_device_train_batch_size=1, report_to=[], save_strategy="no",
    disable_tqdm=True, max_grad_norm=0, use_cpu=device == "cpu",
)
trainer = Trainer(model, arguments, train_dataset=Samples(), optimizers=(SlowSGD(model.parameters(), lr=0.01), None))
""",
        "trainer.train();",
    ),
    "deepchem": (
        """
import deepchem, numpy as np
class Slow(deepchem.models.optimizers.GradientDescent):
    def _create_pytorch_optimizer(self, parameters): return SlowSGD(parameters, lr=0.01)
class SlowBatches(deepchem.models.TorchModel):
    def default_generator(self, *args, **kwargs):
        for batch in super().default_generator(*args, **kwargs):
            delay("data")
            yield batch
loss = deepchem.models.losses.L2Loss()
model = SlowBatches(Net(), loss, batch_size=1, optimizer=Slow(0.01), device=torch.device(device))
dataset = deepchem.data.NumpyDataset(np.ones((STEPS, 4)), np.ones((STEPS, 1)))
""",
        "model.fit(dataset, nb_epoch=1, checkpoint_interval=0);",
    ),
}


def cells(name, steps=24, scale=1.0, gpu=False):
    """The set-up cell, which defines ``truth``, and the cell to profile."""
    setup, cell = LOOPS[name]
    return COMMON.format(steps=steps, scale=scale, gpu=gpu) + setup, cell


def errors(phases, truth, whole):
    """How far each delayed phase is from the truth, as a share of ``whole``."""
    return {phase: abs(phases[phase] - truth[phase]) / whole for phase in ("data", "forward", "backward", "optimizer")}


def profiled(notebook, name):
    """The report, checked loosely as a test on a busy machine must. benchmarks/phases.py holds it to two points."""
    setup, cell = cells(name)
    notebook.run(setup)
    notebook["DELAYS"]["data"] *= 1.75  # Far enough ahead of the model's share to lead, however slow that becomes.
    report = notebook.magic("profile_fit", cell)
    assert report.steps == 24
    assert max(errors(report.phases, notebook["truth"], report.wall_s).values()) < 0.08, report
    return report
