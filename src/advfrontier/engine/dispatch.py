"""Getting a job's tasks done, here or by workers, with smaller batches if memory runs out."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch

from advfrontier.engine.briefing import JobBriefing
from advfrontier.engine.problem import Origin
from advfrontier.engine.shards import Job
from advfrontier.errors import OutOfMemoryError, describe, ran_out_of_memory
from advfrontier.report.progress import Display
from advfrontier.runs.manifest import Manifest
from advfrontier.workers.crew import Crew
from advfrontier.workers.tasks import Chain, run_here


@dataclass
class Dispatcher:
    job: Job
    origin: Origin
    crew: Crew | None
    display: Display
    deadline: float = math.inf
    keep: Callable[[Manifest], None] = lambda manifest: None
    """Is told of a smaller batch, so that a resumed run need not find it again."""
    _briefing: JobBriefing | None = field(default=None, init=False)

    def run(self, chains: Iterable[Chain]) -> None:
        """Each task's work is given the job."""
        if self.crew is None:
            run_here(self.job, chains, self.display, self.deadline)
            return
        if self._briefing is None or self._briefing.job is not self.job:
            self._briefing = JobBriefing(self.job, self.origin)
        self.crew.run(self._briefing, chains, self.display, self.deadline)

    def persevere(self, resumable: Callable[[], None]) -> None:
        while True:
            try:
                return resumable()
            except Exception as error:
                if not ran_out_of_memory(error):
                    raise
                if self.job.manifest.layout.batch_rows == 1:
                    raise OutOfMemoryError(
                        f"Memory ran out even with batches of one row ({describe(error)})."
                    ) from error
            self._halve()

    def _halve(self) -> None:
        self.job.classifier.replay = None  # its recordings would keep the memory of the larger batches
        manifest = self.job.manifest
        layout = manifest.layout.model_copy(update={"batch_rows": manifest.layout.batch_rows // 2})
        self.display.say(f"Memory ran out. Going on with batches of {layout.batch_rows}.")
        self.job = replace(self.job, manifest=manifest.model_copy(update={"layout": layout}))
        self.keep(self.job.manifest)


@contextmanager
def threads_of(crew: Crew | None) -> Iterator[None]:
    """Another number of threads rounds differently, so the driver's own passes take the workers' number."""
    before = torch.get_num_threads()
    if crew is None or crew.agency.threads == before:
        yield
        return
    torch.set_num_threads(crew.agency.threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)
