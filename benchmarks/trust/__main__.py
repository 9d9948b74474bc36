from benchmarks.parts import run_parts
from benchmarks.trust.forms import forms
from benchmarks.trust.further.scoring import further
from benchmarks.trust.harder import harder
from benchmarks.trust.masking import masking
from benchmarks.trust.plain_models import cost, verdicts
from benchmarks.trust.planted import planted
from benchmarks.trust.proxies import proxies

run_parts("trust", "Measure the verdicts.", masking, verdicts, cost, planted, proxies, further, harder, forms)
