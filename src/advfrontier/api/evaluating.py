"""The commands that work on one model's run: check, evaluate, merge, diagnose, certify, export and demo."""

from pathlib import Path

import numpy as np

from advfrontier import progress
from advfrontier.allocator import long_lived
from advfrontier.api.command import command, folder_for, is_run_folder, requesting
from advfrontier.api.result import Certification, Check, Diagnosis, Export, Result
from advfrontier.config import commands as config
from advfrontier.config.quantities import ORDERS, listed, parse_duration, parse_radii, parse_radius
from advfrontier.config.settings import optional_path, path_of, paths_of
from advfrontier.config.threats import parse_threats
from advfrontier.errors import InputError, unknown_choice
from advfrontier.reporting import export as writers
from advfrontier.reporting.columns import exported_changes
from advfrontier.reporting.run_tables import checks_table, verdict_json
from advfrontier.runs.certificates import Smoothed, SmoothingNoise
from advfrontier.runs.findings import warning
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.merging import merge_parts
from advfrontier.runs.outputs import Outputs
from advfrontier.runs.run import Run, open_run
from advfrontier.runs.upgrade import FIRST_EXPORT_COLUMNS
from advfrontier.tasks.certify.effort import Effort

_FOR_SMOOTHING, _FOR_BOUNDS = ("sigma", "draws", "alpha"), ("time_limit", "total_time", "workers", "ray")
_DEFAULT_PROOF_SECONDS = 60
_DEMO_RADII = ("l0=2", "l1=1.5", "l2=0.5", "linf=0.1")
_DEMO_TRAINING_RADII = {"plain": 0.0, "adversarially-trained": 0.12}
_VERIFIER_SECONDS = 300


@command(config.CheckConfig)
def check(given: config.CheckConfig) -> Check:
    """Show how a model and its data are understood, and how long a run would take.

    It makes the checks that `evaluate` makes before it starts, and writes nothing.

    >>> import advfrontier as af
    >>> found = af.check(lambda x: x, ([[0.8, 0.2], [0.4, 0.6]], [0, 0]), "linf")
    >>> found.clean_accuracy, found.has_gradients
    (0.5, True)
    """
    with long_lived():
        from advfrontier.tasks.check import inspect

    with requesting(given) as request:
        table, found, findings = inspect(request)
    figures = {name: found[name] for name in ("clean_accuracy", "estimated_seconds")}
    return Check([table], found, findings, has_gradients=found["gradients"], **figures)


@command(config.EvaluateConfig)
def evaluate(given: config.EvaluateConfig) -> Result:
    """Find the smallest change that fools the model, for each sample.

    Those distances give the robust accuracy at every radius, so no radius need be chosen first. `eps` (a
    number, several, or a mapping from norm to radius) only says where the result reports it, except that an
    attack at one radius, such as "pgd" or "autoattack", runs there. To spend the budget on one radius, give
    it as `focus`, or give `focus=True` with `eps`.

    The model may also be a torch module, a function on torch, NumPy, JAX or TensorFlow arrays, a Keras model
    or a fitted estimator. It is evaluated in evaluation mode, on its own device, and left as it was. The data
    may also be a pair `(x, y)` of arrays or tensors, a data set, a loader or a DataFrame.

    >>> import advfrontier as af
    >>> data = [[0.8, 0.2], [0.45, 0.55]], [0, 1]
    >>> result = af.evaluate(lambda x: x, data, "linf", solver="pgd", eps=0.1)
    >>> result.robust_accuracy("linf", 0.1)
    0.5

    Raises:
        InputError: The model, data, settings or folder cannot be used. Nothing was changed.
        ModelError: The model raised during the search. What was finished is kept in `out`.
    """
    searched = [*listed(given.norms), *parse_threats(given.threats)]
    radii, folder = parse_radii(given.eps, searched), folder_for(given.out)

    with long_lived():
        from advfrontier.engine.evaluation import run_evaluation

    with requesting(given, reviewed=True, extendable=given.out is not None) as request:
        run_evaluation(request, folder)
    return Result(Run(folder), radii)


@command(config.MergeConfig)
def merge(given: config.MergeConfig) -> Result:
    """Join the parts of an evaluation. Gaps and overlaps are refused.

    The parts are folders, or the results of `evaluate(..., shard="2/8")`.

    >>> import advfrontier as af
    >>> data = [[0.9, 0.1], [0.3, 0.7]], [0, 1]
    >>> parts = [af.evaluate(lambda x: x, data, "linf", budget=100, shard=f"{i}/2") for i in (1, 2)]
    >>> af.merge(parts).distances("linf").round(2)
    array([0.4, 0.2])
    """
    parts, whole = [RunFolder(path) for path in paths_of(given.parts)], folder_for(given.out)
    if not parts:
        raise InputError("There is nothing to merge. Give the folder of each part.")
    radii = parse_radii(given.eps, parts[0].manifest().settings.norms)
    merge_parts(parts, whole)
    return Result(Run(whole), radii)


@command(config.DiagnoseConfig)
def diagnose(given: config.DiagnoseConfig) -> Diagnosis:
    """Evaluate, run every check for a failed attack, and say whether the result can be trusted.

    Beyond the checks of `evaluate`, it tries transfer from another model and examines the gradients. In place
    of the data it takes an earlier result of this model, whose settings then apply.

    >>> import advfrontier as af
    >>> data = [[0.9, 0.1], [0.3, 0.7]], [0, 1]
    >>> diagnosis = af.diagnose(lambda x: x, data, "linf", budget=100)
    >>> diagnosis.verdict, diagnosis.to_dict()["checks"]["linf"]["dead-gradients"]["outcome"]
    ('trusted', 'passed')
    """
    radii, resumes = parse_radii(given.eps, listed(given.norms)), is_run_folder(given.data)
    own = (given.out, given.norms, given.budget, radii, given.samples, given.seed)
    if resumes and any(own):
        raise InputError(
            f"{path_of(given.data)} is a run folder, and has its own settings. Give only the model's options."
        )
    folder = folder_for(given.data if resumes else given.out)

    with long_lived():
        from advfrontier.engine.preparation import request_for
        from advfrontier.tasks.diagnose import run_diagnosis

    with requesting(given) as request:
        request = request_for(open_run(folder.path), request) if resumes else request
        run_diagnosis(request, folder, given.transfer_from)
    run = Run(folder)
    tables = [checks_table(run, norm) for norm in run.norms]
    return Diagnosis(tables, verdict_json(run), run.findings(), run.verdict(), result=Result(run, radii))


@command(config.CertifyConfig)
def certify(given: config.CertifyConfig) -> Certification:
    """Prove, for each sample, a radius within which no change fools the model.

    An attack bounds each sample's true distance from above, and a certificate bounds it from below. The
    methods are interval bounds (https://arxiv.org/abs/1810.12715), CROWN (https://arxiv.org/abs/1811.00866),
    alpha-CROWN (https://arxiv.org/abs/2011.13824), branch and bound (https://arxiv.org/abs/2103.06624),
    an exact mixed-integer program (https://arxiv.org/abs/1711.07356), and randomised smoothing
    (https://arxiv.org/abs/1902.02918), which certifies the smoothed classifier. An earlier result can be
    `out`, and then gains the certificates.

    >>> import torch, advfrontier as af
    >>> data = [[0.9, 0.1], [0.3, 0.7]], [0, 1]
    >>> model = torch.nn.Linear(2, 2, bias=False).requires_grad_(False)
    >>> _ = model.weight.copy_(torch.eye(2))
    >>> af.certify(model, data, "linf").radii["linf"].round(2)
    array([0.4, 0.2])
    """
    is_smoothing = given.method == "smoothing"
    for name in _FOR_BOUNDS if is_smoothing else _FOR_SMOOTHING:
        if getattr(given, name) is not None:
            use = "not for --method smoothing" if is_smoothing else "for --method smoothing alone"
            raise InputError(f"--{name.replace('_', '-')} is {use}. Leave it out.")
    folder = folder_for(given.out)
    norms, noise = _norms_to_certify(given, folder), _noise(given)
    radii = parse_radii(given.eps, norms)
    effort = _effort(given, {norm: [one.value for one in radii if one.applies_to(norm)] for norm in norms})

    with long_lived():
        from advfrontier.tasks.certify.certification import certify_run, certify_smoothed

    with requesting(given, norms=norms, eps=None, time_limit=None, reviewed=True) as request:
        if is_smoothing:
            asked = certify_smoothed(request, noise, folder)
            result, radii_in, findings = None, Smoothed.read(folder).radii, []
        else:
            asked = certify_run(request, effort, folder)
            result = Result(Run(folder), radii)
            radii_in, findings = result.certified, result.findings
    proved = {norm: np.nan_to_num(radii_in(norm)[asked], posinf=np.inf) for norm in norms}
    contradictions = [one for one in findings if one.check == "certificate" and one.norm in norms]
    return Certification(proved, result, contradictions, tuple(asked.tolist()))


def _effort(given: config.CertifyConfig, radii: dict[str, list[float]]) -> Effort:
    each, total = (
        None if one is None else parse_duration(one) for one in (given.time_limit, given.total_time)
    )
    if given.method is None and each is None and total is None:
        return Effort("bab", None, _DEFAULT_PROOF_SECONDS, radii, limits_crown=False, seed=given.seed)
    return Effort(given.method or "bab", each, total, radii, seed=given.seed)


def _norms_to_certify(given: config.CertifyConfig, folder: RunFolder) -> list[str]:
    offered = ["l1", "linf"] if given.method == "milp" else ["l1", "l2", "linf"]
    norms = list(dict.fromkeys(str(norm).lower() for norm in listed(given.norms)))
    if not norms:
        run = folder.existing_manifest()
        usual = ["l2"] if given.method == "smoothing" else list(run.settings.norms) if run else offered
        norms = [norm for norm in usual if norm in offered] or usual
    for norm in norms:
        if norm not in ORDERS:
            raise unknown_choice("norm", norm, offered)
        if norm not in offered:
            raise InputError(f"{given.method} cannot certify in {norm}. Give --norm {' or '.join(offered)}.")
    return norms


def _noise(given: config.CertifyConfig) -> SmoothingNoise:
    try:
        sigma = parse_radius(0.25 if given.sigma is None else given.sigma)
    except InputError:
        sigma = 0
    if not 1e-30 < sigma < 1e30:
        raise InputError(f"--sigma is {given.sigma!r}. Give a number above 0, such as 0.25.")
    alpha = 0.001 if given.alpha is None else given.alpha
    if not isinstance(alpha, float) or not 0 < alpha < 0.5:
        raise InputError(f"--alpha is {alpha}. Give a probability between 0 and 0.5, such as 0.001.")
    return SmoothingNoise(sigma=sigma, draws=given.draws or 100_000, alpha=alpha, seed=given.seed)


@command(config.ExportConfig)
def export(given: config.ExportConfig) -> Export:
    """Write a run's per-sample table, its adversarial inputs, or its undecided samples for a verifier.

    It takes a result or a run folder, and needs neither the model nor torch. `out="points.npz"` writes the
    inputs. `format="vnnlib"` writes a VNN-LIB property for each correct sample that is neither broken nor
    certified at `eps`, and VNN-COMP's `instances.csv`, into the folder `out`.

    >>> import advfrontier as af
    >>> data = [[0.9, 0.1], [0.3, 0.7]], [0, 1]
    >>> result = af.evaluate(lambda x: x, data, "linf", budget=100)
    >>> [line.split(",")[:4] for line in af.export(result).text.splitlines()[:2]]
    [['sample', 'norm', 'label', 'status'], ['0', 'linf', '0', 'broken']]
    """
    source, out = RunFolder(path_of(given.folder)), optional_path(given.out)
    suffix = out.suffix.lower()[1:] if out else ""
    kind = given.format or (suffix if suffix in ("json", "npz", "png", "vnnlib") else "csv")
    if kind == "vnnlib":
        return _export_vnnlib(given, source, out)
    for name in ("eps", "model", "time_limit"):
        if getattr(given, name) is not None:
            raise InputError(f"--{name.replace('_', '-')} is for --format vnnlib, not {kind}. Leave it out.")
    _check_destination(kind, source, out)
    has_votes = source.smoothing_file.exists()
    if given.changes or given.rows:
        if given.smoothed or (given.changes and given.rows) or kind in ("png", "npz"):
            flag = "--changes" if given.changes else "--rows"
            raise InputError(f"{flag} gives a table of the attack's points. Use it alone, as csv or json.")
        run = open_run(source.path)
        exported = exported_changes if given.changes else writers.rows_table
        table, findings = exported(run, is_csv=kind == "csv"), run.findings()
    elif given.smoothed or (has_votes and source.existing_manifest() is None):
        if kind in ("png", "npz"):
            raise InputError("A smoothed classifier has no adversarial inputs. Give --format csv or json.")
        votes = Smoothed.read(source)
        table, findings = writers.smoothed_table(votes), [warning(votes.settings.describe())]
    else:
        run = open_run(source.path)
        findings = run.findings()
        if has_votes:
            apart = "The smoothed classifier's certificates are not in this table. Add --smoothed for them."
            findings = [*findings, warning(apart)]
        if out and kind == "png":
            return Export("".join(f"{line}\n" for line in writers.write_pngs(run, out)), findings)
        if out and kind == "npz":
            outputs, name = Outputs.beside(out, "export")
            with outputs.stream(name) as stream:
                writers.write_npz(run, stream, given.clean)
            return Export("", findings)
        table = writers.run_table(run)
    render = writers.as_json if kind == "json" else writers.as_csv
    text = render(table)
    if out:
        outputs, name = Outputs.beside(out, "export")
        if not (outputs.may_replace(name) or given.changes or given.rows):
            outputs.expect(name, render(table[FIRST_EXPORT_COLUMNS.split(",")]).encode())
        outputs.write(name, text.encode())
    return Export("" if out else text, findings)


def _export_vnnlib(given: config.ExportConfig, source: RunFolder, out: Path | None) -> Export:
    from advfrontier.reporting.vnnlib import write_vnnlib

    for name in ("clean", "changes", "rows", "smoothed"):
        if getattr(given, name):
            raise InputError(f"--{name} is not for --format vnnlib. Leave it out.")
    if out is None or source.owns(out):
        raise InputError("The vnnlib format needs a folder of its own. Add --out DIR.")
    run = open_run(source.path)
    if not (radii := parse_radii(given.eps, [*run.norms, *ORDERS])):
        raise InputError("The vnnlib format needs a radius. Add --eps, as in --eps 2/255.")
    if other := next((radius.norm for radius in radii if not radius.applies_to("linf")), None):
        raise InputError(f"VNN-LIB's box is a ball in linf, not {other}. Give a radius in linf.")
    if "linf" not in run.norms:
        raise InputError(
            f"VNN-LIB's box is a ball in linf, but the run has only {', '.join(run.norms)}. "
            "Evaluate with --norm linf."
        )
    seconds = parse_duration(_VERIFIER_SECONDS if given.time_limit is None else given.time_limit)
    lines, findings = write_vnnlib(run, radii, out, optional_path(given.model), seconds)
    return Export("".join(f"{line}\n" for line in lines), [*run.findings(["linf"]), *findings])


def _check_destination(kind: str, source: RunFolder, out: Path | None) -> None:
    if kind == "png" and (out is None or source.owns(out)):
        raise InputError("The png format needs a folder of its own. Add --out DIR.")
    if kind == "npz" and out is None:
        raise InputError("The npz format is binary, and needs a file. Add --out FILE.npz.")
    if kind != "png" and out and (out.is_dir() or source.owns(out)):
        raise InputError(f"{out} is a folder, or part of the run itself. Name another file with --out.")


@command(config.DemoConfig)
def demo(given: config.DemoConfig) -> dict[str, Result]:
    """Train two small digit classifiers and evaluate them. Works offline.

    It returns the results of the "plain" and the "adversarially-trained" one, by those names::

        af.rank(af.demo().values())
    """
    from advfrontier.tasks.demo import digits, trained_network

    out, results = path_of(given.out), {}
    RunFolder(out).existing_manifest()
    training, test = digits()
    for name, radius in _DEMO_TRAINING_RADII.items():
        progress.say(f"Preparing the {name} network on scikit-learn's handwritten digits.")
        network = trained_network(training, radius, out / f"{name}.safetensors")
        results[name] = evaluate(network, test, name=name, eps=_DEMO_RADII, out=out / name)
    return results
