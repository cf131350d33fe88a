"""The machine and the versions that a report was measured on."""

from __future__ import annotations

from msgspec import Struct

from nbperf.core import units


class Environment(Struct, frozen=True):
    python: str = ""
    torch: str = ""
    platform: str = ""
    #: The cores that this process may use, by its affinity mask and its cgroup.
    cores: int = 0
    threads: int = 0
    device: str = "cpu"
    gpu: str | None = None
    cuda: str | None = None
    #: Other processes on that GPU, or ``None`` where the driver would not say.
    gpu_neighbours: int | None = None

    def summary(self) -> str:
        machine = f"{self.gpu} ({self.device})" if self.gpu else self.device.upper()
        return f"{machine} · {units.count(self.cores, 'core')} · torch {self.torch} · Python {self.python}"

    def warnings(self) -> list[str]:
        notes = []
        if self.gpu_neighbours:
            others = units.count(self.gpu_neighbours, "other process", "other processes")
            notes.append(f"This GPU is shared with {others}, so timings may be slower and noisier than on their own.")
        if self.device == "cpu" and self.threads > self.cores > 0:
            notes.append(
                f"torch runs {self.threads} threads, but this process may use {units.count(self.cores, 'core')}. "
                f"Try torch.set_num_threads({self.cores})."
            )
        return notes
