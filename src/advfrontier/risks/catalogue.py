"""The risks by name: ours, and those that plug-ins give as `advfrontier.risks` entry points."""

import pkgutil
from importlib.metadata import entry_points

from advfrontier.errors import InputError, refusing, unknown_choice
from advfrontier.risks.risk import Risk

GROUP = "advfrontier.risks"
OWN: dict[str, str] = {
    "poisoning": "advfrontier.risks.poisoning:RISK",
    "extraction": "advfrontier.risks.privacy:EXTRACTION",
    "membership": "advfrontier.risks.privacy:MEMBERSHIP",
    "attribute": "advfrontier.risks.privacy:ATTRIBUTE",
    "inversion": "advfrontier.risks.privacy:INVERSION",
    "speech": "advfrontier.risks.speech:SPEECH",
    "transcription": "advfrontier.risks.speech:TRANSCRIPTION",
    "text": "advfrontier.risks.text:TEXT",
    "llm": "advfrontier.risks.llm:RISK",
    "art": "advfrontier.risks.art:RISK",
}
"""Where each one's `Risk` is. Those modules import nothing heavy."""


def risk_names() -> list[str]:
    return list(dict.fromkeys([*OWN, *sorted(entry_points(group=GROUP).names)]))


def risk_named(name: str) -> Risk:
    if name not in OWN and name not in risk_names():
        raise unknown_choice("risk", name[:60], risk_names())
    with refusing(f"The risk {name} cannot be loaded", "Mend or remove its plug-in."):
        risk = pkgutil.resolve_name(OWN[name]) if name in OWN else entry_points(group=GROUP)[name].load()
    if not isinstance(risk, Risk):
        raise InputError(f"The plug-in {name} names a {type(risk).__name__}. It must name a Risk.")
    return risk
