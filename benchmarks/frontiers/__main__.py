from benchmarks.frontiers.attacks import leaderboard
from benchmarks.frontiers.defences import ranking
from benchmarks.frontiers.ensembles import autoattack, tiers
from benchmarks.frontiers.scale import scale
from benchmarks.parts import run_parts

run_parts("frontiers", "Measure the paper's findings.", ranking, tiers, autoattack, leaderboard, scale)
