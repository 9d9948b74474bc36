from benchmarks.parts import run_parts
from benchmarks.race.ablation import ablation
from benchmarks.race.speed import autoattack, speed
from benchmarks.race.tightness import exact, held_out, tuning, unseen, verified

run_parts("race", "Measure the race.", tuning, held_out, unseen, exact, verified, ablation, speed, autoattack)
