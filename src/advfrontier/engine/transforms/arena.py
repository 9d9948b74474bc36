"""One shard under one threat: what each sample has spent, and the best parameters that it has."""

import zlib

import numpy as np
import torch
from torch import Tensor

from advfrontier.engine.transforms.family import THROWS, ImageFamily
from advfrontier.engine.transforms.judge import Aim, Inputs, Judge, Slopes


class Arena:
    """`rows` are positions among its inputs, each of which the model classifies correctly."""

    def __init__(self, judge: Judge, family: ImageFamily, inputs: Inputs, seed: tuple[int, ...]) -> None:
        self.judge, self.family, self.inputs, self._seed = judge, family, inputs, seed
        self.everyone = torch.arange(len(inputs), device=inputs.clean.device)
        parts = map(inputs.of_rows, self.everyone.split(judge.rows))
        self.clean_leads = torch.cat([judge.leads(part.clean, part.goal) for part in parts])

        self.strength = torch.full_like(self.clean_leads[:, 0], torch.inf)
        self.winner = inputs.clean.new_zeros(len(inputs), family.size)
        """The weakest success."""
        self.first_winner = self.winner.clone()
        self.closest, self.closest_margin = self.winner.clone(), self.strength.clone()
        """What has come nearest to a success."""
        self.queries = torch.ones_like(self.everyone)
        self.live_balance = torch.zeros_like(self.everyone)
        """Usable gradients, less dead ones."""
        self.garbled = torch.zeros_like(self.everyone)

    def standing(self) -> Tensor:
        return self.everyone[self.strength.isinf()]

    def fallen(self) -> Tensor:
        return self.everyone[self.strength.isfinite()]

    def rivals(self, most: int) -> list[Tensor]:
        """Columns of each sample's likeliest wrong classes."""
        count = min(most, self.clean_leads.shape[1] - 1)
        return list(self.clean_leads.argsort(dim=1, stable=True)[:, :count, None].unbind(1))

    def throws(self, rows: Tensor, purpose: str, steps: int) -> Tensor:
        """`[steps, rows, THROWS]` uniform numbers, which depend on the sample and never on the batch."""
        seeds = (
            [*self._seed, zlib.crc32(purpose.encode()), sample]
            for sample in self.inputs.ids[rows.cpu().numpy()]
        )
        draws = [np.random.default_rng(seed).random((steps, THROWS), np.float32) for seed in seeds]
        return torch.from_numpy(np.stack(draws, 1)).to(rows.device)

    def margins(self, rows: Tensor, parameters: Tensor) -> Tensor:
        """One query for each row. A sample may have several, and nothing is recorded."""
        found = []
        for part, given in zip(rows.split(self.judge.rows), parameters.split(self.judge.rows), strict=True):
            with torch.no_grad():
                points = self.family.points(self.inputs.clean[part], given)
            found.append(self.judge.leads(points, self.inputs.goal.of_rows(part)).amin(1))
        return self._counted(rows, torch.cat(found), 1)

    def slopes(self, rows: Tensor, parameters: Tensor | None, aim: Aim) -> Slopes:
        """The ascent is in the parameters, or without any, in the clean points. `aim` is for all samples."""
        found = []
        for place in torch.arange(len(rows), device=rows.device).split(self.judge.rows):
            part = rows[place]
            leaf = None if parameters is None else parameters[place].requires_grad_()
            points = (
                self.inputs.clean[part] if leaf is None else self.family.points(self.inputs.clean[part], leaf)
            )
            margin, aimed, ascent = self.judge.slopes(
                points, self.inputs.goal.of_rows(part), aim if isinstance(aim, str) else aim[part]
            )
            self.live_balance[part] += torch.where(ascent.abs().amax(1) > 0, 1, -1)
            if leaf is not None:
                ascent = torch.autograd.grad(points, leaf, ascent)[0].nan_to_num_(0, 0, 0)
            found.append((margin, aimed, ascent))
        margin, aimed, ascent = map(torch.cat, zip(*found, strict=True))
        return Slopes(self._counted(rows, margin, 2), aimed, ascent)

    def record(self, rows: Tensor, parameters: Tensor, margins: Tensor) -> Tensor:
        """Keep what is best so far, and say which rows are successes. A sample has one row at most."""
        success = margins < 0
        if self.judge.classifier.is_random and success.any():
            hopeful = success.clone()
            success[hopeful] = self.judge.verified(
                self.family, self.inputs.of_rows(rows[hopeful]), parameters[hopeful]
            )
        nearer = margins < self.closest_margin[rows]
        self.closest[rows[nearer]], self.closest_margin[rows[nearer]] = parameters[nearer], margins[nearer]
        if success.any():
            rows, parameters = rows[success], parameters[success]
            strength, before = self.family.strength(parameters), self.strength[rows]
            weaker, first = strength < before, before.isinf()
            self.first_winner[rows[first]] = parameters[first]
            self.winner[rows[weaker]], self.strength[rows[weaker]] = parameters[weaker], strength[weaker]
        return success

    def _counted(self, rows: Tensor, margins: Tensor, cost: int) -> Tensor:
        self.queries.index_add_(0, rows, torch.full_like(rows, cost))
        self.garbled.index_add_(0, rows, margins.isnan().long())
        return margins.where(~margins.isnan(), torch.inf)
