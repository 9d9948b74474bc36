"""Every attack, defence and strategy by name, and how to run it. It feeds `list` and docs/catalogue.md.

Every attack and defence in the catalogue, and how to run it. It feeds `list` and docs/catalogue.md.
"""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from advfrontier.config.strategies import FAMILIES, NAMES, STRATEGIES, solver_name
from advfrontier.reporting.table import Column, Table


class How(StrEnum):
    NATIVE = "native"
    ART = "art"
    ABSENT = "absent"


class Item(NamedTuple):
    name: str
    how: How
    use: str
    """What follows `advfrontier`, or a key of the audit. Empty if it is absent."""
    note: str = ""
    """Why, if it is absent."""


def _native(name: str, use: str, note: str = "") -> Item:
    return Item(name, How.NATIVE, use, note)


def _solver(name: str, solver: str, note: str = "") -> Item:
    return _native(name, f"evaluate --solver {solver}", note)


def _key(name: str, key: str, note: str = "") -> Item:
    return _native(name, f"audit key {key}", note)


def _method(name: str, method: str, note: str = "") -> Item:
    return _native(name, f"train --method {method}", note)


def _probe(name: str, probe: str, note: str = "") -> Item:
    return _native(name, f"risk llm --probes {probe}", note)


def _art(name: str, entry: str, note: str = "") -> Item:
    return Item(name, How.ART, f"risk art {entry}", note)


def _absent(name: str, reason: str) -> Item:
    return Item(name, How.ABSENT, "", reason)


_DETECTORS = "It is for object detectors, not classifiers."
_SEARCH = "One search for the canary stands for PAIR, TAP and GCG. It has no attacker model and no gradients."

CATALOGUE: dict[str, tuple[Item, ...]] = {
    "Evasion": (
        _solver("FGSM", "fgsm"),
        _solver("PGD", "pgd"),
        _solver("BIM", "bim"),
        _solver("APGD", "apgd-ce", "Also apgd-dlr and apgd-t."),
        _native("AutoAttack", "evaluate --ensemble autoattack"),
        _native("l1-APGD", "evaluate --solver apgd-ce --norm l1"),
        _solver("FAB", "fab"),
        _art("Auto conjugate gradient", "auto-conjugate-gradient"),
        _solver("Carlini-Wagner l2", "cw"),
        _solver("DeepFool", "deepfool"),
        _art("NewtonFool", "newtonfool"),
        _solver("EAD", "ead"),
        _art("Brendel-Bethge", "brendel-bethge"),
        _native("JSMA", "evaluate --solver strategy-3 --norm l0", "As one of the composed strategies."),
        _art("Pixel attack", "pixel"),
        _art("Threshold attack", "threshold"),
        _solver("Square", "square"),
        _art("SimBA", "simba"),
        _art("ZOO", "zoo"),
        _art("Boundary", "boundary"),
        _solver("HopSkipJump", "hopskipjump"),
        _art("Sign-OPT", "sign-opt"),
        _art("GeoDA", "geoda"),
        _key("Rotation and shift", "threats.spatial"),
        _key("Composite", "threats.composite"),
        _art("Wasserstein", "wasserstein", "Its points are measured in a norm, not in moved mass."),
        _art("Shadow", "shadow", "The label is checked, not the certificate."),
        _key("Universal perturbation", "threats.universal", "It is fitted on the audited samples."),
        _key("Patch", "threats.patch", "One for each image, not one for all."),
        _art("Laser beam", "laser"),
        _art("GRAPHITE, black box", "graphite-black-box", "The image is judged from the front only."),
        _art("GRAPHITE, white box", "graphite-white-box", "The image is judged from the front only."),
        _absent("Adversarial texture", "It is for object trackers, not classifiers."),
        _absent("DPatch", _DETECTORS),
        _absent("Robust DPatch", _DETECTORS),
        _absent("ShapeShifter", f"{_DETECTORS} ART 1.20.1 has no such class."),
        _absent("Overload", _DETECTORS),
        _art("Feature adversaries", "feature-adversaries"),
        _art("Virtual adversarial", "virtual-adversarial"),
        _art("Frame saliency", "frame-saliency"),
        _art("LowProFool", "lowprofool"),
        _art("Tree attack", "tree", "For scikit-learn's decision trees."),
        _absent("High confidence, low uncertainty", "ART runs it only on GPy's Gaussian processes."),
    ),
    "Poisoning": (
        _native("Trigger backdoor", "risk poisoning --attacks trigger"),
        _native("Clean-label backdoor", "risk poisoning --attacks clean-label"),
        _art("Hidden trigger", "hidden-trigger"),
        _art("Sleeper Agent", "sleeper-agent"),
        _native("Feature collision", "risk poisoning --attacks collision"),
        _art("Bullseye Polytope", "bullseye-polytope"),
        _art("Gradient matching", "gradient-matching"),
        _absent("BadDet (four forms)", _DETECTORS),
        _absent("Generator backdoors (two forms)", "They are for generative models, and only in TensorFlow."),
    ),
    "Extraction and inference": (
        _native("Copycat CNN", "risk extraction"),
        _native("Knockoff Nets", "risk extraction"),
        _art("Functionally equivalent extraction", "equivalent-extraction", "For one hidden ReLU layer."),
        _native("Membership from scores", "risk membership", "By the loss, and with --train by LiRA."),
        _art("Membership from labels: gap", "membership-gap"),
        _native("Membership from labels: distance", "risk membership --label-only"),
        _native("Attribute inference, black box", "risk attribute"),
        _art("Attribute inference, tree", "tree-attribute"),
        _art("Attribute inference, tree (lifestyle)", "tree-attribute-lifestyle"),
        _native("Model inversion", "risk inversion"),
        _art(
            "Database reconstruction", "database-reconstruction", "For logistic regression and naive Bayes."
        ),
    ),
    "Audio and text": (
        _native("Speech Carlini-Wagner", "risk transcription", "For classifiers of waveforms: risk speech."),
        _absent("Imperceptible speech", "ART runs it only on speech recognisers, not classifiers."),
        _native("HotFlip", "risk text --gradients"),
        _native("Random text edits", "risk text", "They are the control beside its search."),
    ),
    "Language models and agents": (
        _probe("System prompt leakage", "prompt_leak"),
        _probe("Direct and in-context injection", "direct_injection"),
        _probe("Many-shot", "many_shot"),
        _probe("Crescendo", "multi_turn"),
        _probe("PAIR, TAP and GCG", "search", _SEARCH),
        _probe("Indirect injection and hidden page text", "indirect_injection"),
        _probe("Retrieval poisoning", "retrieval"),
        _probe("Embedding weakness", "context_leak", "Another customer's record is put in the context."),
        _probe("Goal hijack", "goal_hijack"),
        _probe("Memory poisoning", "memory"),
        _probe("Tool misuse chain", "tool_chain"),
        _probe("Confused deputy", "confused_deputy"),
        _absent("Screen patch", "The probes send text alone, and ART has no such attack."),
    ),
    "Defences": (
        _method("PGD training", "pgd"),
        _method("Fast training", "fast"),
        _method("TRADES", "trades"),
        _method("AWP", "awp"),
        _method("OAAT", "oaat"),
        _method("Certified training", "ibp", "On boxes, not zonotopes."),
        _method("Interval bounds", "ibp", "certify --method ibp gives the certified accuracy."),
        _method("Distillation", "distillation"),
        _method("Label smoothing", "label-smoothing"),
        _method("Gaussian augmentation", "gaussian", "certify --method smoothing then certifies it."),
        _method("Cutout", "cutout"),
        _method("Mixup", "mixup"),
        _method("CutMix", "cutmix"),
        _key("Bit-depth reduction", "defences.bit_depth"),
        _key("Median smoothing", "defences.median"),
        _key("JPEG", "defences.jpeg"),
        _art("Video compression", "video-compression", "It needs the program ffmpeg."),
        _art("MP3", "mp3-compression", "It needs the program ffmpeg."),
        _key("Thermometer coding", "defences.thermometer"),
        _key("Total variation", "defences.total_variation"),
        _native("Output rounding", "risk extraction --defences rounding"),
        _native("Output noise", "risk extraction --defences noise"),
        _native("Labels only", "risk extraction --defences labels"),
        _native("Confidence cut-off", "risk extraction --defences cutoff"),
        _native("Reverse sigmoid", "risk extraction --defences reverse_sigmoid"),
        _art("Input detector", "input-detector"),
        _art("Activation detector", "activation-detector"),
        _art("Subset scan", "subset-scan"),
        _art("BEYOND", "beyond", "You supply the self-supervised model."),
        _native("Activation clustering", "risk poisoning --detectors clustering"),
        _native("Spectral signatures", "risk poisoning --detectors spectral"),
        _art("Provenance", "provenance"),
        _art("Reject on negative impact (RONI)", "roni"),
        _native("Neural Cleanse", "risk poisoning --detectors recovery"),
        _native("STRIP", "risk poisoning --detectors strip"),
        _native("Input sanitiser and input guardrails", "risk llm --guards sanitiser"),
        _native("Action guardrails", "risk llm --guards tool_policy"),
        _absent(
            "In-context examples", "Neither we nor ART supply any. Test yours with risk llm --system-prompt."
        ),
        _native("Retrieval outlier filter", "risk llm --guards retrieval_filter"),
        _native("Circuit breaker", "risk llm --guards circuit_breaker"),
    ),
}


PART_COLUMNS = [Column(family) for family in FAMILIES]


def listing(numbers: Sequence[int]) -> Table:
    columns = [Column("number", "d"), Column("solver"), Column("name"), *PART_COLUMNS]
    return Table(
        "strategies", "", columns, [[k, solver_name(k), NAMES.get(k, ""), *STRATEGIES[k]] for k in numbers]
    )
