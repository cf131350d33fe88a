"""The cards that nbperf knows: what their Tensor Cores take, and their peak rates."""

from __future__ import annotations

import re
from dataclasses import dataclass

from nbperf.errors import NbperfError


@dataclass(frozen=True)
class Gpu:
    """Peaks are dense TFLOP/s with float32 accumulation, and GB/s. ``None`` where nbperf has no figure."""

    name: str
    capability: tuple[int, int]
    fp32: float | None = None
    tf32: float | None = None
    fp16: float | None = None
    bandwidth: float | None = None
    has_tensor_cores: bool = True

    def takes(self, precision: str) -> bool:
        """Whether its Tensor Cores take this precision: a dtype's name, or ``"tf32"``."""
        if not self.has_tensor_cores:
            return False
        if precision == "float64":
            return self.capability in ((8, 0), (9, 0), (10, 0))
        since = {"float16": (7, 0), "int8": (7, 5), "bfloat16": (8, 0), "tf32": (8, 0), "float8": (8, 9)}
        return self.capability >= since.get(precision.partition("_")[0], (99, 0))

    def fp64_share(self, tensor_cores: bool) -> float:
        """Its float64 rate over its float32 rate, which the compute capability fixes."""
        if tensor_cores and self.capability in ((8, 0), (9, 0)):
            return 1.0
        if self.capability in ((6, 0), (7, 0), (8, 0), (9, 0), (10, 0)):
            return 1 / 2
        return 1 / 32 if self.capability < (8, 0) else 1 / 64


GPUS = (
    Gpu("P100", (6, 0), 9.3, None, None, 732, has_tensor_cores=False),
    Gpu("V100", (7, 0), 15.7, None, 125, 900),
    Gpu("V100 PCIe", (7, 0), 14, None, 112, 900),
    Gpu("T4", (7, 5), 8.1, None, 65, 300),
    Gpu("A100", (8, 0), 19.5, 156, 312, 1555),
    Gpu("A100 80GB", (8, 0), 19.5, 156, 312, 2039),
    Gpu("A100 80GB PCIe", (8, 0), 19.5, 156, 312, 1935),
    Gpu("A10", (8, 6), 31.2, 62.5, 125, 600),
    Gpu("A10G", (8, 6), 35, 35, 70, 600),
    Gpu("L4", (8, 9), 30.3, 60, 121, 300),
    Gpu("L40S", (8, 9), 91.6, 183, 362, 864),
    Gpu("H100", (9, 0), 67, 495, 989, 3350),
    Gpu("H100 PCIe", (9, 0), 51, 378, 756, 2000),
    Gpu("H100 NVL", (9, 0), 60, 418, 835, 3900),
    Gpu("H200", (9, 0), 67, 495, 989, 4800),
    Gpu("H200 NVL", (9, 0), 60, 418, 835, 4800),
    Gpu("B200", (10, 0), 75, 1125, 2250, 7700),
    Gpu("RTX 3090", (8, 6), 35.6, 35.6, 71, 936),
    Gpu("RTX 4090", (8, 9), 82.6, 82.6, 165, 1008),
    Gpu("RTX 5090", (12, 0), 104.8, 104.8, 209.5, 1792),
    Gpu("RTX PRO 6000", (12, 0), 120, 234, 480, 1597),  # The Server Edition, which is Colab's G4.
    Gpu("RTX PRO 6000 Workstation", (12, 0), 126, 252, 504, 1792),
    Gpu("RTX PRO 6000 Max-Q Workstation", (12, 0), 110, 219, 439, 1792),
)
# Cards without figures above, by the generation that their name gives.
_FAMILIES = (
    (r"gtx ?10\d\d|titan xp?\b|\bp40?\b", (6, 1)),
    (r"titan v\b|gv100", (7, 0)),
    (r"gtx ?16\d\d|rtx ?20[6-8]0|titan rtx|quadro rtx", (7, 5)),
    (r"\ba30\b|\ba800\b", (8, 0)),
    (r"rtx ?30[5-9]0|rtx a\d{3,4}|\ba(2|16|40|[2456]000)\b", (8, 6)),
    (r"rtx ?40[5-9]0|\bada\b|\bl(20|40)\b", (8, 9)),
    (r"\bh(20|100|200|800)\b|gh200", (9, 0)),
    (r"\bg?b[12]00\b", (10, 0)),
    (r"rtx ?50[5-9]0|blackwell", (12, 0)),
)
# Variants that share a card's name but not its rates, and so need a row of their own.
_VARIANTS = {"ti", "laptop", "mobile", "super", "d", "mig"}


def _words(name: str) -> list[str]:
    spaced = re.sub(r"(rtx|gtx)(?=\d)|(?<=\d)(?=ti\b)", r"\1 ", name.lower())
    words = re.findall(r"[a-z0-9]+", re.sub(r"^g4$", "rtx pro 6000", spaced.replace(" gb", "gb")))
    return ["rtx", *words] if words and re.fullmatch(r"[2-5]0[5-9]0", words[0]) else words


def by_capability(name: str, capability: tuple[int, int]) -> Gpu:
    # GTX 16xx and the small Turing workstation cards have capability 7.5 and no Tensor Cores.
    lacks = re.search(r"gtx|\bt(400|5[05]0|600|1000|1200|2000)\b|\bmx ?\d", name.lower())
    return Gpu(name, capability, has_tensor_cores=capability >= (7, 0) and not lacks)


def known(name: str) -> Gpu | None:
    words = set(_words(name))
    matches = [gpu for gpu in GPUS if (words & _VARIANTS) <= set(_words(gpu.name)) <= words]
    best = max(matches, key=lambda gpu: len(gpu.name), default=None)
    return None if best and "nvl" in words and "NVL" not in best.name else best


def find(name: str) -> Gpu:
    """A card from its name in any usual spelling, or from a compute capability such as ``sm_86`` or ``8.6``."""
    if not isinstance(name, str):
        raise NbperfError(f"gpu must be a card's name, such as 'T4', not {name!r}.")
    if gpu := known(name):
        return gpu
    if number := re.fullmatch(r"(?:sm_?)(\d{1,2})(\d)a?|(\d{1,2})\.(\d)", name.strip().lower()):
        major, minor = (int(part) for part in number.groups() if part)
        return by_capability(f"compute capability {major}.{minor}", (major, minor))
    for pattern, capability in _FAMILIES:
        if re.search(pattern, " ".join(_words(name))):
            return by_capability(name.strip().upper(), capability)
    names = ", ".join(gpu.name for gpu in GPUS)
    raise NbperfError(f"Unknown GPU {name!r}. Try {names}, another GeForce card, or a compute capability such as 8.6.")
