import os

import pytest

from nbperf import NbperfError
from nbperf.hardware import gpus, machine
from nbperf.report import units
from nbperf.report.environment import Environment
from nbperf.tools.tc_check.roofline import Roofline


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    def build(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)), raising=False)
    return build


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/\n", {"cpu.max": "max 100000"}, 16),
        ("0::/job/step\n", {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}, 3),
        ("4:cpu,cpuacct:/docker/1\n", {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ("4:cpu:/\n", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_cores_follow_the_affinity_mask_and_the_cgroup(cgroup, membership, files, cores):
    cgroup(membership, files)
    assert machine.cores() == cores


def test_free_memory_follows_the_cgroup_and_counts_the_page_cache_as_free(cgroup):
    cgroup("0::/\n", {"memory.max": "2000", "memory.current": "1900", "memory.stat": "anon 1400\ninactive_file 500\n"})
    assert machine.free_host_memory() == 600


def test_a_shared_gpu_and_too_many_threads_are_mentioned():
    assert "2 other processes" in Environment(device="cuda:1", gpu_neighbours=2).warnings()[0]
    assert "set_num_threads(2)" in Environment(cores=2, threads=64).warnings()[0]
    assert not Environment(cores=2, threads=2, gpu_neighbours=0).warnings()


@pytest.mark.parametrize(
    ("spelling", "name", "capability"),
    [
        ("t4", "T4", (7, 5)),
        ("NVIDIA H100 80GB HBM3", "H100", (9, 0)),
        ("NVIDIA H100 PCIe", "H100 PCIe", (9, 0)),
        ("NVIDIA A100-SXM4-40GB", "A100", (8, 0)),
        ("3090", "RTX 3090", (8, 6)),
        ("rtx3080ti", "RTX3080TI", (8, 6)),
        ("sm_120", "compute capability 12.0", (12, 0)),
    ],
)
def test_gpu_names(spelling, name, capability):
    assert (gpus.find(spelling).name, gpus.find(spelling).capability) == (name, capability)


def test_a_card_gets_no_other_cards_peaks():
    assert gpus.known("NVIDIA GeForce RTX 4090 Laptop GPU") is None and gpus.known("NVIDIA A10M") is None
    with pytest.raises(NbperfError):
        gpus.find("")


def test_a_variant_with_a_row_gets_its_own_peaks(monkeypatch):
    monkeypatch.setattr(gpus, "GPUS", (*gpus.GPUS, variant := gpus.Gpu("RTX 3090 Ti", (8, 6), 40)))
    assert gpus.known("NVIDIA GeForce RTX 3090 Ti") is variant and gpus.known("RTX 3090").name == "RTX 3090"


def test_units():
    assert [units.seconds(v) for v in (None, 0, 1.234e-5, 0.99996, 59.0, 150)] == [
        "–",
        "0 s",
        "12.3 µs",
        "1.00 s",
        "59.0 s",
        "2.50 min",
    ]
    assert [units.percent(v) for v in (0, 0.001, 0.624, 0.999, 1)] == ["0%", "<1%", "62%", ">99%", "100%"]
    assert [units.listing(list(names)) for names in ("a", "ab", "abcdef")] == ["a", "a and b", "a, b, c and 3 more"]


@pytest.mark.parametrize(
    ("name", "float64", "float16", "bandwidth"),
    [
        ("Tesla T4", 0.254, 65, 300),
        ("NVIDIA L4", 0.473, 121, 300),
        ("Tesla V100-PCIE-16GB", 7, 112, 900),
        ("NVIDIA A100-SXM4-40GB", 9.7, 312, 1555),
        ("NVIDIA A100-SXM4-80GB", 9.7, 312, 2039),
        ("NVIDIA A100 80GB PCIe", 9.7, 312, 1935),
        ("NVIDIA A10G", 0.547, 70, 600),
        ("NVIDIA H100 80GB HBM3", 33.5, 989, 3350),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", 1.875, 480, 1597),
        ("G4", 1.875, 480, 1597),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", 1.72, 439, 1792),
    ],
)
def test_peak_rates(name, float64, float16, bandwidth):
    roofline = Roofline(gpus.find(name))
    peaks = roofline.peak("float64", False) / 1e12, roofline.peak("float16", True) / 1e12, roofline.bandwidth / 1e9
    assert peaks == pytest.approx((float64, float16, bandwidth), rel=0.01)
