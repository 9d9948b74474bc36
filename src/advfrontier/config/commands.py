"""The settings of each command. They are its function's keywords, and its flags."""

from collections.abc import Mapping, Sequence
from dataclasses import field
from typing import Annotated, Any, Literal

from advfrontier.config.defences import parse_defence
from advfrontier.config.problem import DataOptions, ModelOptions, Options
from advfrontier.config.quantities import Radii, listed
from advfrontier.config.risk import RiskSettings
from advfrontier.config.server import ServerOptions
from advfrontier.config.settings import File, Flag, SettingGroup, whole
from advfrontier.config.strategies import MOST_SAMPLES, MOST_STEPS, MOST_TRIALS
from advfrontier.config.threats import parse_threats
from advfrontier.config.training import RECIPES, Choices

MOST_HARDENED = 100

Texts = str | Sequence[str] | None
Norms = Annotated[Texts, Flag("--norm", help="l0, l1, l2 or linf. By default all that apply.")]
Budgets = Annotated[int | str | Sequence[int | str] | None, Flag("--tier")]
Folders = Annotated[File | Sequence[File], Flag(metavar="DIR..."), listed]
"""Listing them keeps results alive whose folders are temporary."""
Out = Annotated[File | None, Flag(required=True)]
"""Python makes do with a temporary folder, but a command's results would be lost in one."""


class Watched(SettingGroup):
    progress: bool = False
    """Show progress on stderr, as the command does."""


class Parallel(Watched):
    workers: int | None = None
    """So many processes, each with a GPU or a share of the cores. By default one."""
    ray: str | None = None
    """Run the workers on Ray: local for a private instance, auto, or the head's HOST:PORT."""


class Seeded(SettingGroup):
    seed: Annotated[int, whole("seed", 0)] = 0
    """Decides every random draw."""


class Sampled(SettingGroup):
    samples: Annotated[int | None, whole("number of samples", 1)] = None
    """Use only so many: the first, or a draw by class if the data is sorted."""


class Named(SettingGroup):
    name: Annotated[str | None, str] = None
    """What reports call the model. By default its file's stem."""


class AtRadii(SettingGroup):
    eps: Radii = None
    """Report robust accuracy here: 8/255, or linf=8/255 for one norm."""


class Pooled(AtRadii):
    pool: File | None = None
    """Score against this frozen pool's frontier."""


class Scored(SettingGroup):
    trapezoid: bool = False
    """Score attacks by AttackBench's trapezoids."""


class Subject(SettingGroup):
    model: Any = field(kw_only=False)
    """A model file, file.py:function, timm:NAME, hf:NAME or robustbench:NAME."""
    data: Any = field(kw_only=False)
    """Arrays (.npz with x and y), a table, or a folder of images or recordings."""


class Defended(SettingGroup):
    defence: Annotated[Any, Flag(kind=str), parse_defence] = None
    """A defence to put round the model, as in jpeg=50 or median. Python also takes a `Defence` object."""


class Budgeted(Subject, Sampled, Defended):
    norms: Norms = field(default=None, kw_only=False)
    budget: int | str | None = None
    """Queries for each sample and norm, such as 4k. A forward or a backward pass is one. By default each
    sample gets what it needs; or 1000 if the model's gradients may mislead, and 5000 without any."""


class Searching(Budgeted, Seeded, AtRadii):
    ensemble: Annotated[File | None, Flag(kind=str)] = None
    """race, paper, gradient-free or a file; or, with eps, autoattack, autoattack-rand or autoattack-plus.
    By default it follows the model."""
    solver: Annotated[Any, Flag(kind=str)] = None
    """One solver alone: fmn, ddn, alma, pdgd, pdpgd, sigma-zero, apgd-min-ce, apgd-min-dlr, fab, deepfool,
    superdeepfool, cw, ead, square, sparse-rs, hopskipjump or strategy-N; or, with eps, fgsm, bim, pgd,
    apgd-ce, apgd-dlr or apgd-t; or a plug-in's name. Python also takes a solver's class or `Recipe`."""
    focus: Annotated[bool | float | str | Mapping[str, float | str] | None, Flag(kind=bool)] = None
    """Retire a sample once it is broken within eps, and without a budget spend most on those near eps. The
    curve is then loose at any other radius."""


class Evaluation(Searching, Named):
    """What the engine is asked for."""

    threats: Annotated[Mapping[str, Any] | Texts, Flag("--threat"), parse_threats] = None
    """A threat beyond norms, as in rotation=30, hue, or spatial:degrees=10,pixels=2. Python also takes a
    mapping from names to settings or to `Threat` objects. With threats, only the norms that are named run."""
    remedies: bool = True
    """Whether a failed check leads to more searching, outside the budget."""
    trajectories: bool = False
    """Record each run's best distance every 10 queries."""
    time_limit: float | str | None = None
    """Stop after 30s, 10m or 2h, with partial results."""
    shard: str | None = None
    """Do only part i of n, as in 2/8, for `merge` to join."""


class EvaluateConfig(Evaluation, Parallel, Options):
    out: Out = None
    """The run folder. The same settings resume it, and a larger budget extends it."""


class CheckConfig(Budgeted, Watched, Options):
    """Those of `evaluate` that decide what is opened, and how long a run would take."""


class DiagnoseConfig(Searching, Watched, Options):
    data: Any = field(kw_only=False)
    """Data, as for `evaluate`, or a run folder of this model."""
    out: File | None = None
    """A run folder to make or resume. By default none is kept."""
    transfer_from: Any = None
    """A model whose points are tried on this one. By default one is fitted."""


class CertifyConfig(Subject, AtRadii, Sampled, Seeded, Parallel, Options):
    norms: Norms = field(default=None, kw_only=False)
    """l1, l2 or linf. By default the run's, or all; l2 for smoothing."""
    out: Out = None
    """A run folder to add to, or a new one. The same settings resume it."""
    method: Literal["ibp", "crown", "alpha-crown", "bab", "milp", "smoothing"] | None = None
    """Intervals, linear bounds, optimised ones, branch and bound, exact, or by noise. By default crown, and
    then bab for as long as the limits allow, or for a minute if none is given."""
    time_limit: float | str | None = None
    """On each sample: 30s, 10m or 2h. By default 60s for alpha-crown, bab and milp."""
    total_time: float | str | None = None
    """On all the proofs together. It goes first to the samples whose band is widest."""
    sigma: float | str | None = None
    """For smoothing, the noise's deviation. By default 0.25."""
    draws: Annotated[int | None, whole("number of --draws", 1, 10**9)] = None
    """For smoothing, on each sample. By default 100000."""
    alpha: float | None = None
    """For smoothing, the chance that a certificate is wrong. By default 0.001."""


class HardenConfig(AtRadii, Defended, Parallel, ModelOptions, ServerOptions):
    model: Any = field(kw_only=False)
    """The model that the run was made of."""
    run: Annotated[File, Flag(metavar="DIR")] = field(kw_only=False)
    """A finished run on a table. Its samples and its search are used, and the results are kept in it."""
    columns: Annotated[str | int | Sequence[str | int] | None, Flag("--column")] = None
    """A column to make immutable, by name, or an array's by position. By default the most used."""
    top: Annotated[int, whole("number of columns", 1, MOST_HARDENED)] = 3
    """Without any that are named, try so many."""
    together: bool = False
    """Make the columns immutable all at once, and not each alone."""
    time_limit: float | str | None = None
    """Stop after 30s, 10m or 2h. What is unfinished shows no gain."""
    ensemble: Annotated[File | None, Flag(kind=str)] = None
    """The run's ensemble file, if it had one."""
    solver: Annotated[Any, Flag(kind=str)] = None
    """The run's solver, if that was your own."""
    abstain: str | None = None
    """The detector's flag, output:KEY, if the run had one."""


class MergeConfig(AtRadii):
    parts: Folders = field(kw_only=False)
    """Every folder that `evaluate --shard` wrote."""
    out: Out = None
    """The folder for the whole run."""


class ExportConfig(SettingGroup):
    folder: Annotated[File, Flag(metavar="DIR")] = field(kw_only=False)
    """A run folder."""
    format: Literal["csv", "json", "npz", "png", "vnnlib"] | None = None
    """A table (csv, json), inputs (npz, png) or properties (vnnlib). By default out's suffix, or csv."""
    out: File | None = None
    """The file to write, or the folder for png and vnnlib. Without it the table is given as text."""
    clean: bool = False
    """In npz, add the clean inputs as `clean`."""
    changes: bool = False
    """For a table, a row for each value that an adversarial point changes."""
    rows: bool = False
    """For a table, each adversarial point as a row with the data's own columns."""
    smoothed: bool = False
    """The smoothed classifier's table, in a folder with a run too."""
    eps: Radii = None
    """For vnnlib, the radius in linf, such as 2/255."""
    model: File | None = None
    """For vnnlib, the ONNX file to name in instances.csv. It is checked against the run."""
    time_limit: float | str | None = None
    """For vnnlib, the verifier's time for each instance: 30s, 10m. By default 5m."""


class DemoConfig(Watched):
    out: File = "runs/demo"
    """Where to put the runs and the chart."""


class RankConfig(Pooled):
    runs: Folders = field(kw_only=False)
    """Run folders, on the same samples."""
    norms: Norms = field(default=None, kw_only=False)
    freeze: File | None = None
    """Write these models to a new pool file."""


class CompareConfig(Named, Defended, Watched, ModelOptions, ServerOptions):
    candidate: Any = field(kw_only=False)
    """A model, as for `evaluate`, or a finished run folder."""
    reference: File = field(kw_only=False)
    """A run folder. Its samples and settings are used."""
    norms: Norms = field(default=None, kw_only=False)
    out: File | None = None
    """The run folder for a candidate that is a model."""
    tiers: Budgets = None
    """A budget at which to stop and compare. By default they follow the ensemble."""
    ensemble: Annotated[File | None, Flag(kind=str)] = None
    """By default the reference's."""
    solver: Annotated[Any, Flag(kind=str)] = None
    """One solver, in place of an ensemble."""


class ReportConfig(Pooled, Scored):
    folders: Folders = field(kw_only=False)
    """Run folders, and folders of `bench` or `allocate`."""
    norms: Norms = field(default=None, kw_only=False)
    out: File
    """The HTML file to write."""
    figures: File | None = None
    """Also write charts (SVG, PDF, PNG) and tables (CSV, Markdown, LaTeX) here."""


class BenchmarkConfig(Subject, Sampled, Seeded, Named, Scored, Parallel, Options):
    attacks: Annotated[Sequence[Any] | Mapping[str, Any], Flag("--attack")] = field(kw_only=False)
    """race, paper, a solver, an ensemble file, file.py:function, or LIBRARY:NAME from adv-lib, foolbox,
    torchattacks, art or autoattack."""
    norms: Norms = field(default=None, kw_only=False)
    out: Out = None
    """The benchmark folder. What it holds is scored too, and not run again."""
    budget: int | str = 2000
    """The cap on queries for each sample, attack and norm."""


class LeaderboardConfig(Scored):
    folders: Folders = field(kw_only=False)
    """Benchmark folders, run folders, or AttackBench's results."""
    to_attackbench: File | None = None
    """Also write our runs here, in AttackBench's format."""
    dataset: str = "data"
    """The data set's name in that format."""


class AllocateConfig(Sampled, Seeded, Parallel):
    fit: Sequence[Any] | Mapping[str, Any]
    """A model to fit on, or MODEL@DATA with its own data."""
    out: File
    """The folder for the pools and the results. The same settings resume it."""
    hold_out: Sequence[Any] | Mapping[str, Any] = ()
    """A model to test the fit on, likewise."""
    data: Any = None
    """The data for models that have none of their own."""
    norms: Norms = None
    tiers: Budgets = None
    """A budget. By default 4k, 8k and 12k."""
    targets: Annotated[int, whole("number of targets", 0, 99)] = 9
    """Guided runs of each solver."""
    restarts: Annotated[int, whole("number of restarts", 0, 99)] = 5
    """Restarts of each solver."""
    solvers: Annotated[Texts, Flag("--solver")] = None
    """A solver to add to the pool, such as strategy-83."""


class StrategiesConfig(Seeded, Parallel, ModelOptions, DataOptions):
    model: Any = field(default=None, kw_only=False)
    """As for `evaluate`. Without it, only report."""
    data: Any = field(default=None, kw_only=False)
    """As for `evaluate`."""
    out: File | None = None
    """The folder of results. The same settings resume it."""
    only_list: Annotated[bool, Flag("--list")] = False
    """List the strategies, and run none."""
    study: File | None = None
    """Repeat the paper's study on the data in this folder."""
    only: Texts = None
    """Numbers, ranges and names, as in 0-95,pgd."""
    where: Texts = None
    """A filter on a part, as in loss=ce,dlr."""
    parts: str | None = None
    """file.py:function that adds your own parts."""
    steps: Annotated[int, whole("number of steps", 2, MOST_STEPS)] = 100
    """Of each strategy."""
    trials: Annotated[int | None, whole("number of trials", 1, MOST_TRIALS)] = None
    """Repeats with other random starts. By default 1."""
    samples: Annotated[int | None, whole("number of samples", 1, MOST_SAMPLES)] = None
    """Use only so many: the first, or a draw by class if the data is sorted. By default 100."""
    dataset: str | None = None
    """The data set's name. By default the model's."""
    robust: bool = False
    """This is that data set's robust model."""
    norms: Norms = None
    """Name the best in l0, l2 or linf. By default in each."""
    theta: Annotated[float | Sequence[float] | None, Flag(kind=list[float])] = None
    """Name the best with this weight on time. By default 0."""
    figures: File | None = None
    """Also write the charts and tables here."""


class TrainConfig(Choices, Sampled, Seeded, Watched):
    dataset: Annotated[str, Flag(help=f"{', '.join(RECIPES)}.")] = field(kw_only=False)
    files: File = field(kw_only=False)
    """The folder with that data set's files, as published."""
    out: File
    """The model's .safetensors file. The test split goes beside it."""
    epochs: Annotated[int | None, whole("number of epochs", 1)] = None
    """By default the recipe's."""
    overwrite: bool = False
    """Replace an earlier model."""


class InitConfig(Subject, Watched, Options):
    out: File = "audit.yaml"
    """The file to write. It must not exist."""


class AuditConfig(Parallel):
    config: File | Mapping[str, Any] = field(kw_only=False)
    """A YAML file. `advfrontier init` writes one."""
    out: Out = None
    """The folder for the reports. The same settings resume it."""


class RiskRun(Seeded, Watched):
    out: File | None = None
    """A folder for risk.json and any saved inputs."""
    time_limit: float | str | None = None
    """Stop after 30s, 10m or 2h."""


class RiskConfig(RiskRun, ModelOptions, DataOptions):
    name: str = field(kw_only=False)
    """Which risk, as `advfrontier risk` lists them."""
    settings: RiskSettings | Mapping[str, Any] = field(kw_only=False)
    """The risk's own, by the names of its keys in an audit."""


class CatalogueConfig(SettingGroup):
    word: str = field(default="", kw_only=False)
    """Show only the entries that mention this."""
    how: Literal["native", "art", "absent"] | None = None
    """Show only those that are offered in this way."""
