"""What may change and what counts as a success: norms, the domain, goals, and threats beyond norms.

Subclass `Threat` for a threat of your own. Importing this package needs no torch.
"""

from advfrontier.config.threats import THREATS, Threat

__all__ = ["THREATS", "Threat"]
