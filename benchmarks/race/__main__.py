import argparse

from advfrontier.cli.allocator import keep_freed_memory
from benchmarks.measuring import hardware
from benchmarks.race.ablation import ablation
from benchmarks.race.speed import autoattack, speed
from benchmarks.race.tightness import exact, held_out, tuning, unseen, verified

PARTS = {
    part.__name__: part for part in (tuning, held_out, unseen, exact, verified, ablation, speed, autoattack)
}

parser = argparse.ArgumentParser(prog="python -m benchmarks.race", description="Measure the race.")
parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
names = parser.parse_args().parts or list(PARTS)
if unknown := set(names) - set(PARTS):
    parser.error(f"unknown parts: {', '.join(sorted(unknown))}")
keep_freed_memory()  # for peers too
print(hardware())
for name in names:
    PARTS[name]()
