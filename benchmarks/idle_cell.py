"""What `%fast on` adds to a cell that runs no model, with Lightning and Hugging Face imported.

python benchmarks/idle_cell.py
"""

import statistics

from harness import finish, result, run

CELL, ROUNDS, CELLS = "rows = sorted(range(9))", 9, 50

run("import lightning, torchvision\nfrom transformers import BertModel, Trainer")
times = {"off": [], "on": []}
for _ in range(ROUNDS):
    for switch, found in times.items():
        run(f"%fast {switch}")
        found += [run(CELL) for _ in range(CELLS)]
off, on = (1e3 * statistics.median(each) for each in times.values())
result("a cell that runs no model", f"{on:.2f} ms, beside {off:.2f} ms", "1 ms more", on - off < 1)
finish()
