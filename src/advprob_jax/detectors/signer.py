"""Running a plan's step over a source, to get signatures."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from advprob_jax.classifiers.classifier import Classifier, Done
from advprob_jax.data.source import Concatenation, Source
from advprob_jax.probes.plan import Plan, Statistics
from advprob_jax.probes.step import Step
from advprob_jax.runtime.threads import map_ahead


class Signed(NamedTuple):
    """Rows of results. An image with an error has prediction -1 and a signature of NaN."""

    indices: np.ndarray
    predictions: np.ndarray
    signatures: np.ndarray  # images × epsilons × columns
    embeddings: np.ndarray  # with no columns, unless they were asked for
    errors: np.ndarray  # a message or None

    @classmethod
    def of(cls, done: Done) -> Signed:
        predictions, signatures, embeddings = done.results
        is_good = done.batch.is_readable & np.isfinite(signatures).all(axis=(1, 2))
        errors = [error or "The classifier's outputs are not finite" for error in done.batch.errors]
        return cls(
            done.indices,
            np.where(is_good, predictions, -1).astype(int),
            np.where(is_good[:, None, None], signatures, np.nan),
            np.where(is_good[:, None], embeddings, np.nan),
            np.where(is_good, np.array(None), np.array(errors, object)),
        )

    @classmethod
    def join(cls, parts: Sequence[Signed]) -> Signed:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    @classmethod
    def regroup(cls, parts: Iterable[Self], rows: int) -> Iterator[Signed]:
        """Cut a stream anew, into parts of exactly so many rows and a last one with the rest."""
        pending, count = [], 0
        for part in parts:
            pending.append(part)
            count += len(part.indices)
            while count >= rows:
                joined = cls.join(pending)
                yield cls(*(column[:rows] for column in joined))
                pending, count = [cls(*(column[rows:] for column in joined))], count - rows
        if count:
            yield cls.join(pending)


class Signer:
    def __init__(
        self,
        classifier: Classifier,
        plan: Plan,
        statistics: Statistics,
        precision: str,
        *,
        keeps_embeddings: bool = False,
    ) -> None:
        self.classifier, self.plan = classifier, plan
        self.step = Step(classifier, plan, statistics, precision, keeps_embeddings)
        self.program = classifier.program(self.step, passes=max(1, len(plan.probes)))

    def run(
        self, source: Source, epsilons: Sequence[float], title: str | None, size: int | None = None
    ) -> Iterator[Done]:
        """Yield the step's results for the source in order, a batch at a time."""
        steps = np.array(epsilons, np.float32)
        return self.classifier.run(self.program, source, steps, size=size, title=title)

    def sign(self, source: Source, epsilons: Sequence[float], title: str | None = None) -> Signed:
        if not len(source):
            none, shape = np.zeros(0, int), (0, len(epsilons), len(self.plan.measurements))
            return Signed(none, none, np.zeros(shape, np.float32), np.zeros((0, 0)), none)
        if len(source) == 1 and self._shares:
            return self._sign_on_every_core(source, epsilons)
        return Signed.join(list(map(Signed.of, self.run(source, epsilons, title))))

    def sign_each(
        self, sources: Sequence[Source], epsilons: Sequence[float], title: str | None = None
    ) -> list[np.ndarray]:
        """Return each source's signatures, from one job so that small ones share a compilation."""
        signatures = self.sign(Concatenation(sources), epsilons, title).signatures
        return np.split(signatures, np.cumsum([len(source) for source in sources[:-1]], dtype=int))

    @functools.cached_property
    def _shares(self) -> list[tuple[list[int], "Signer"]]:
        """The plan's columns dealt out by objective, for a network too light to split its layers.

        Each core repeats the clean pass, and then makes only its own share of the other ten.
        """
        hardware, objectives = self.classifier.hardware, self.plan.objectives
        count = min(hardware.cores, len(objectives))
        if not hardware.is_cpu or self.classifier.has_heavy_kernels or count < 2:
            return []
        owners = [
            objectives.index(m.probe.objective) % count if m.probe else 0
            for m in self.plan.measurements
        ]
        shares = []
        for core in range(count):
            columns = [column for column, owner in enumerate(owners) if owner == core]
            plan = Plan(tuple(self.plan.measurements[column] for column in columns))
            signer = Signer(self.classifier, plan, self.step.statistics, self.step.precision)
            shares.append((columns, signer))
        return shares

    def _sign_on_every_core(self, source: Source, epsilons: Sequence[float]) -> Signed:
        columns, signers = zip(*self._shares, strict=True)
        indices, steps = np.arange(1), np.array(epsilons, np.float32)
        batch = source.read(indices, self.classifier.framing)
        parts = map_ahead(
            lambda each: each.program(batch.images, steps, size=1), signers, len(signers)
        )
        predictions, signatures, embeddings = zip(*parts, strict=True)
        joined = np.concatenate(signatures, axis=2)[:, :, np.argsort(np.concatenate(columns))]
        return Signed.of(Done(indices, batch, (predictions[0], joined, embeddings[0])))
