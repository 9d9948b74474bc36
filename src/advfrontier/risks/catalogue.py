"""The risks by name: ours, and those that plug-ins give as `advfrontier.risks` entry points."""

import pkgutil

from advfrontier.config.plugins import Registry
from advfrontier.risks.risk import Risk

_OWN = {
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


RISKS: Registry[Risk | str] = Registry("risk", "a Risk", lambda found: isinstance(found, Risk), _OWN)


def risk_named(name: str) -> Risk:
    found = RISKS.named(name)
    risk: Risk = pkgutil.resolve_name(found) if isinstance(found, str) else found
    return risk
