"""The three magics over the real training frameworks."""

import delays
import pytest
import torch
from support import QUICK_BENCH, codes, finding, flat, process_state

import nbperf
from nbperf._compat.flags import Flags
from nbperf.speedups.data.workers import DatasetGuard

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
def test_each_delay_lands_in_its_phase(notebook, name, monkeypatch):
    monkeypatch.setattr(DatasetGuard, "after_batch", lambda self: "")  # The data set notes its own delays.
    report = delays.profiled(notebook, name)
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


@pytest.mark.parametrize("base", ["HuggingFaceModel", "Overriding"])
def test_deepchems_own_hugging_face_loop_has_its_batches_timed(notebook, base):
    notebook.run(f"""
        import deepchem, numpy as np
        from deepchem.models.torch_models.hf_models import HuggingFaceModel
        from transformers import BatchEncoding, BertConfig, BertForSequenceClassification
        class Overriding(HuggingFaceModel):
            def fit_generator(self, *args, **kwargs): return super().fit_generator(*args, **kwargs)
        def tokenizer(texts, **options):
            time.sleep(0.05)
            return BatchEncoding({{"input_ids": torch.ones(len(texts), 4, dtype=torch.long)}})
        sizes = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
        config = BertConfig(num_labels=1, **sizes)
        model = {base}(BertForSequenceClassification(config), tokenizer, task="regression", batch_size=2)
        dataset = deepchem.data.NumpyDataset(np.array(["CCO"] * 24), np.zeros((24, 1)))
    """)
    report = notebook.magic("profile_fit", "model.fit(dataset, nb_epoch=1, checkpoint_interval=0);")
    assert report.steps == 12 and report.phases["data"] > 0.45
    assert "`_prepare_batch`" in finding(report, "data-bound").message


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


def counting():
    calls = []
    return calls, lambda graph, inputs: lambda *args: (calls.append(1), graph(*args))[1]


@pytest.mark.parametrize(("name", "model"), [("lightning", "lit"), ("huggingface", "model"), ("deepchem", "model")])
def test_compile_reaches_the_network_and_checkpoints_load_both_ways(notebook, name, model):
    prepare(notebook, name)
    plain = notebook.run(f"import copy\ncopy.deepcopy({FITS[name][2]})")
    calls, backend = counting()
    assert nbperf.compile(notebook[model], backend=backend) is notebook[model]
    notebook.run(FITS[name][1])
    compiled = notebook.run(FITS[name][2])
    plain.load_state_dict(compiled.state_dict())
    compiled.load_state_dict(plain.state_dict())
    assert len(calls) >= 24


def test_the_callback_compiles_a_single_embedding_from_a_yaml_file(notebook, tmp_path):
    (tmp_path / "fit.yaml").write_text(
        "trainer:\n  max_epochs: 1\n  callbacks:\n    - class_path: nbperf.lightning.Compile\n"
        "      init_args: {backend: eager, matmul_precision: high}\n"
    )
    notebook.run(DATA + LIT.replace("network()", "nn.Embedding(2, 2)").replace("batch[0]", "batch[1]"))
    flags, graphs = Flags(), torch._dynamo.utils.counters["stats"]["unique_graphs"]
    try:
        cli = notebook.run(
            "from lightning.pytorch.cli import LightningCLI\nLightningCLI(Lit, args=['fit', '-c', 'fit.yaml'])"
        )
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        flags.restore()
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs
    assert list(torch.load(cli.trainer.checkpoint_callback.best_model_path, weights_only=False)["state_dict"]) == [
        "net.weight"
    ]


def test_logging_in_a_compiled_lightning_step_keeps_the_eager_time_and_points_to_the_network(notebook):
    notebook.run(
        DATA
        + LIT
        + """
class Logging(Lit):
    def forward(self, batch): return super().training_step(batch)
    def training_step(self, batch): return self(batch)
lit, trainer = Logging(), lightning.Trainer(max_epochs=1, limit_val_batches=0)
"""
    )
    report = notebook.magic(QUICK_BENCH, "trainer.fit(lit)")
    assert report.variants["eager"].median_s > 0 and any("inner network" in each.fix for each in report.findings), (
        report
    )


def test_generate_is_compiled_and_save_pretrained_leaves_no_file(notebook, tmp_path):
    notebook.run("""
        from transformers import GPT2Config, GPT2LMHeadModel
        model = torch.compile(GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=20)).eval())
        prompt = torch.ones(1, 3, dtype=torch.long)
    """)
    report = notebook.magic(
        QUICK_BENCH, "model.generate(prompt, max_new_tokens=4, min_new_tokens=4)\nmodel.save_pretrained('saved')"
    )
    assert report.variants["default"].status == "ok" and report._data.steps == 4, report
    assert not (tmp_path / "saved").exists()


def test_experiment_loggers_hear_nothing_of_the_trials(notebook, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    notebook.run(
        DATA
        + (
            "import wandb\nfrom torch.utils.tensorboard import SummaryWriter\nmodel, writer, run = network(), "
            "SummaryWriter('board'), wandb.init(mode='offline')"
        )
    )
    try:
        report = notebook.magic(
            QUICK_BENCH,
            "loss = model(X).sum()\nwriter.add_scalar('trial', loss, 0)\nwandb.log({'a': 1}); run.log({'a': 1})",
        )
        notebook.run("writer.add_scalar('real', 1, 0); writer.close(); wandb.log({'real': 1})")
        assert notebook["run"].step == 1
    finally:
        notebook["run"].finish()
    events = next((tmp_path / "board").iterdir()).read_bytes()
    assert b"real" in events and b"trial" not in events and "TensorBoard and Weights & Biases" in flat(report)


@pytest.mark.parametrize("magic", ["profile_fit", "tc_check", QUICK_BENCH])
def test_a_compiled_transformer_is_not_compiled_again(notebook, magic):
    notebook.run("""
        from transformers import GPT2Config, GPT2LMHeadModel
        model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=20, use_cache=False))
        x, graphs = torch.ones(1, 3).long(), []
        model.compile(backend=lambda graph, inputs: (graphs.append(graph), graph)[1])
        model(x).logits.sum().backward()
    """)
    graphs = len(notebook["graphs"])
    report = notebook.magic(magic, "for _ in range(12): model(x).logits.sum().backward()")
    assert len(notebook["graphs"]) == graphs > 0 and "recompile" not in codes(report)
