"""Several detectors measured by one step, so that a pass that they have in common is made once."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import jax
import numpy as np

from advprob_jax.detectors.detector import Detector
from advprob_jax.detectors.signer import Signer
from advprob_jax.probes.plan import Measurement, Plan, Statistics


@dataclass
class Team:
    """Detectors of one classifier and precision, whose statistics agree where they overlap."""

    members: dict[str, Detector] = field(default_factory=dict)
    statistics: Statistics = field(default_factory=dict)

    @property
    def leader(self) -> Detector:
        return next(iter(self.members.values()))

    @property
    def plan(self) -> Plan:
        """Every member's columns, with its epsilon folded in: to be run at an epsilon of 1."""
        return Plan(tuple(dict.fromkeys(m for d in self.members.values() for m in _scaled(d))))

    def signer(self) -> Signer:
        return Signer(self.leader.classifier, self.plan, self.statistics, self.leader.precision)

    def deal(self, signatures: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        """Give each member its own columns of the team's signatures."""
        columns = self.plan.measurements
        for name, detector in self.members.items():
            yield name, signatures[:, [columns.index(each) for each in _scaled(detector)]]

    def admits(self, detector: Detector) -> bool:
        ours, theirs = (
            jax.tree.leaves([each[key] for key in self.statistics if key in detector.statistics])
            for each in (self.statistics, detector.statistics)
        )
        return (
            detector.precision == self.leader.precision
            and detector.classifier.fingerprint == self.leader.classifier.fingerprint
            and all(map(np.array_equal, ours, theirs, strict=True))
        )


def form_teams(detectors: Mapping[str, Detector]) -> list[Team]:
    teams: list[Team] = []
    for name, detector in detectors.items():
        team = next((team for team in teams if team.admits(detector)), None)
        if team is None:
            teams.append(team := Team())
        team.members[name] = detector
        team.statistics |= detector.statistics
    return teams


def _scaled(detector: Detector) -> list[Measurement]:
    return [measurement.scaled(detector.epsilon) for measurement in detector.plan.measurements]
