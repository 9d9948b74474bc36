from benchmarks.own_models.gradient_free import black_box, gradient_free
from benchmarks.own_models.loading import imagenet, zoo_files
from benchmarks.own_models.tables import tables
from benchmarks.parts import run_parts

run_parts(
    "own_models", "Measure real models and data.", tables, gradient_free, black_box, zoo_files, imagenet
)
