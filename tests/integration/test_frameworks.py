"""The three magics over the real training frameworks."""

import delays
import pytest
import torch
from support import QUICK_BENCH, codes, finding, flat, process_state

pytestmark = pytest.mark.full

DATA = """
from torch.utils.data import DataLoader, TensorDataset
X, Y = torch.randn(48, 8), torch.randint(2, (48,))
loader = DataLoader(TensorDataset(X, Y), 4, shuffle=True)
def network(): return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 2))
"""
LIT = """
import lightning
class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = network()
    def training_step(self, batch):
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss)
        return loss
    def validation_step(self, batch): self.log("accuracy", self.net(batch[0]).mean())
    def train_dataloader(self): return loader
    def val_dataloader(self): return DataLoader(loader.dataset, 16)
    def configure_optimizers(self): return torch.optim.Adam(self.parameters())
"""
#: Set-up, the cell, and an expression for the network. Each makes 24 steps.
FITS = {
    "lightning": (
        LIT + "lit = Lit()\ntrainer = lightning.Trainer(max_epochs=2, log_every_n_steps=1)",
        "trainer.fit(lit)",
        "lit",
    ),
    "huggingface": (
        """
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments
config = BertConfig(vocab_size=50, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
model = BertForSequenceClassification(config)
rows = [{"input_ids": torch.randint(50, (6,)), "labels": int(label), "unused": 0} for label in Y]
arguments = TrainingArguments(
    "out", num_train_epochs=2, per_device_train_batch_size=2, gradient_accumulation_steps=2, save_steps=2,
    save_total_limit=1, eval_strategy="epoch", report_to=["tensorboard"], logging_steps=1, disable_tqdm=True,
)
trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:8])
""",
        "trainer.train();",
        "model",
    ),
    "deepchem": (
        """
import deepchem, numpy as np
np.random.seed(0)
model = deepchem.models.TorchModel(network(), deepchem.models.losses.L2Loss(), batch_size=4, model_dir="out")
dataset = deepchem.data.NumpyDataset(X.numpy(), X[:, :2].numpy())
""",
        "model.fit(dataset, nb_epoch=2, checkpoint_interval=2);",
        "model.model",
    ),
    "skorch": (
        """
import skorch
module = network()
net = skorch.NeuralNetClassifier(module, criterion=nn.CrossEntropyLoss, max_epochs=2, batch_size=4, train_split=None)
""",
        "net.fit(X, Y);",
        "module",
    ),
    "torchtnt": (
        """
from torchtnt.framework.train import train
from torchtnt.framework.unit import TrainUnit
class Unit(TrainUnit):
    def __init__(self):
        super().__init__()
        self.module = network()
        self.optimizer = torch.optim.Adam(self.module.parameters())
    def train_step(self, state, data):
        self.optimizer.zero_grad()
        F.cross_entropy(self.module(data[0]), data[1]).backward()
        self.optimizer.step()
unit = Unit()
""",
        "train(unit, loader, max_epochs=2)",
        "unit.module",
    ),
}
each_framework = pytest.mark.parametrize("name", FITS)


def prepare(notebook, name):
    notebook.run("torch.manual_seed(0)" + DATA + FITS[name][0])


def weights(notebook, name):
    return notebook.run(f"torch.cat([w.detach().flatten() for w in {FITS[name][2]}.parameters()])")


def trained_plainly(notebook, name):
    prepare(notebook, name)
    notebook.run(FITS[name][1])
    return weights(notebook, name)


@each_framework
def test_profile_fit_trains_exactly_as_without_it(notebook, name):
    expected = trained_plainly(notebook, name)
    prepare(notebook, name)
    before = process_state()
    report = notebook.magic("profile_fit", FITS[name][1])
    assert process_state() == before and torch.equal(weights(notebook, name), expected)
    assert report.steps == 24 and list(report.recorded_steps)[:1] == [5] and report._data.python is not None
    assert min(report.phases[phase] for phase in ("data", "forward", "backward", "optimizer")) > 0
    assert (report.phases["evaluation"] > 0) == (name in ("lightning", "huggingface"))
    assert (
        report.to_dict()["data"]["samples_per_step"] == 4 and not report.notes and "eval-with-grad" not in codes(report)
    )


@each_framework
@pytest.mark.parametrize("magic", ["profile_fit", "tc_check"])
def test_a_fit_stops_early(notebook, name, magic):
    prepare(notebook, name)
    report = notebook.magic(f"{magic} --steps 5", FITS[name][1])
    assert "Stopped after 5 steps" in flat(report)
    assert magic != "tc_check" or {op.backward for op in report.ops if op.module} == {False, True}


@each_framework
def test_compile_bench_times_a_fit_and_harms_nothing(notebook, tmp_path, name):
    expected = trained_plainly(notebook, name)
    prepare(notebook, name)
    files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file() and ".ipython" not in path.parts}
    report = notebook.magic(QUICK_BENCH, FITS[name][1])
    assert report.variants["default"].status == "ok", report
    assert report.variants["eager"].median_s > 1e-4, "a finished fit, which does nothing, was timed"
    assert {
        path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file() and ".ipython" not in path.parts
    } == files
    fix = {"lightning": "self.net", "huggingface": "torch_compile=True"}.get(name, FITS[name][2])
    assert fix in report.variants["default"].fix and "graph-break" not in codes(report)
    notebook.run(FITS[name][1])
    assert torch.equal(weights(notebook, name), expected)


def test_a_finished_trainer_is_not_taken_for_a_fast_one(notebook):
    trained_plainly(notebook, "lightning")
    assert "finished already" in notebook.refusal(QUICK_BENCH, "trainer.fit(lit)")


def test_lightning_cli(notebook):
    notebook.run(DATA + LIT + "from lightning.pytorch.cli import LightningCLI")
    report = notebook.magic(
        "profile_fit", "LightningCLI(Lit, args=['fit', '--trainer.max_epochs=1', '--seed_everything=0']);"
    )
    assert report.steps == 12 and report.layers[0].name == "net"


@pytest.mark.parametrize("name", ["lightning", "huggingface", "deepchem"])
def test_each_delay_lands_in_its_phase(notebook, name):
    setup, cell = delays.cells(name)
    notebook.run(setup)
    report = notebook.magic("profile_fit", cell)
    assert report.steps == 24
    assert max(delays.errors(report.phases, notebook["truth"], report.wall_s).values()) < 0.08, report
    own_words = {"lightning": "num_workers", "huggingface": "dataloader_num_workers", "deepchem": "fit_generator"}
    assert own_words[name] in finding(report, "data-bound").fix


def test_a_dmpnn_on_real_molecules_waits_for_its_batches(notebook):
    notebook.run("""
        import deepchem, numpy as np, pathlib
        from rdkit import RDConfig
        lines = pathlib.Path(RDConfig.RDContribDir, "FreeWilson/data/CHEMBL2321810.smi").read_text().splitlines()
        graphs = deepchem.feat.DMPNNFeaturizer().featurize([line.split()[0] for line in lines[:96]])
        dataset = deepchem.data.NumpyDataset(graphs, np.zeros((96, 1)))
        model = deepchem.models.DMPNNModel(batch_size=16, enc_hidden=16, ffn_hidden=16)
    """)
    report = notebook.magic("profile_fit", "model.fit(dataset, nb_epoch=2);")
    assert report.steps == 12 and report.to_dict()["data"]["samples_per_step"] == 16
    notebook.run("epochs = 1\n" + finding(report, "data-bound").fix)
    assert notebook["model"].get_global_step() == 18


def test_an_uncached_disk_dataset_gets_its_cache_size(notebook, monkeypatch):
    import time

    from deepchem.data import datasets

    load = datasets.load_from_disk
    monkeypatch.setattr(datasets, "load_from_disk", lambda path: (time.sleep(0.02), load(path))[1])
    prepare(notebook, "deepchem")
    notebook.run("dataset = deepchem.data.DiskDataset.from_numpy(dataset.X, dataset.y)\ndataset.memory_cache_size = 0")
    cell = "model.fit(dataset, nb_epoch=5, checkpoint_interval=0);"
    notebook.run(finding(notebook.magic("profile_fit", cell), "disk-cache").fix)
    assert "disk-cache" not in codes(notebook.magic("profile_fit", cell))
