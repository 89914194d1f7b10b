"""Which classifiers are studied, and which images serve what."""

from dataclasses import dataclass, replace
from pathlib import Path

from advprob_jax.data.opening import open_images
from advprob_jax.data.source import Source

FOUR = ["lsun_resize", "tinyimagenet_resize", "tinyimagenet_crop", "svhn"]
TITLES = {
    "lsun_resize": "LSUN (r)",
    "lsun_crop": "LSUN (c)",
    "places_crop": "Places (c)",
    "tinyimagenet_resize": "TinyImageNet (r)",
    "tinyimagenet_crop": "TinyImageNet (c)",
    "tinyimagenet_smooth": "TinyImageNet, smooth",
    "svhn": "SVHN",
    "cifar10": "CIFAR-10",
    "cifar100": "CIFAR-100",
}
_DOMAINS = ("cifar10", "cifar100", "svhn")


@dataclass(frozen=True)
class Setup:
    """A classifier, and the folder of samples. Without one, the whole named sets are fetched."""

    family: str
    domain: str
    checkpoint: str
    preprocess: str
    samples: Path | None = None

    @property
    def name(self) -> str:
        return f"{self.family}-{self.domain}"

    @property
    def title(self) -> str:
        return f"{TITLES[self.domain]} {'ResNet' if self.family == 'resnet' else 'DenseNet'}"

    @property
    def five(self) -> list[str]:
        """AdvProb's OOD sets."""
        return [FOUR[0], "places_crop" if self.samples else "lsun_crop", *FOUR[1:]]

    @property
    def others(self) -> list[str]:
        """The OOD sets that are not among the four: harder ones, and the nearest last."""
        near = "cifar100" if self.domain == "cifar10" else "cifar10"
        return ["tinyimagenet_smooth", "places_crop", near] if self.samples else ["lsun_crop", near]

    def open(self, name: str, split: str = "test") -> Source:
        if self.samples is None:
            return open_images(f"{name}:{split}" if name in _DOMAINS else name)
        return open_images(self.samples / f"{name}{f'_{split}' * (name in _DOMAINS)}.npz")

    def halves(self, name: str) -> tuple[Source, Source]:
        """Return the images that may be fitted on, and those that are reported."""
        source = self.open(name)
        rows = range(len(source))
        start, cut = (2000, 3000) if self._borrows(name) else (0, len(source) // 2)
        return source.select(rows[start:cut]), source.select(rows[cut:])

    def train(self) -> Source:
        if self._borrows(self.domain):
            return self.open(self.domain).select(range(2000))
        return self.open(self.domain, "train")

    def _borrows(self, name: str) -> bool:
        return self.samples is not None and name == self.domain == "svhn"  # it has no training file


def choose_setups(data: Path | None, checkpoints: list[str], *, is_full: bool) -> dict[str, Setup]:
    """Start from the weights at hand, and lay each `FAMILY-DOMAIN=PRESET:PATH` over them."""
    setups = [Setup("densenet", d, f"odin-densenet-{d}", "odin") for d in _DOMAINS[:2]]
    if data:
        weights = data / "weights"
        setups = [Setup("densenet", d, f"{weights}/densenet100_{d}.pth", "odin") for d in _DOMAINS]
        setups.insert(0, Setup("resnet", "cifar10", f"{weights}/resnet20_cifar10.th", "imagenet"))
    for text in checkpoints:
        name, _, source = text.partition("=")
        preset, _, path = source.partition(":")
        setups.append(Setup(*name.split("-"), path, preset))
    samples = data / "images" if data and not is_full else None
    return {setup.name: replace(setup, samples=samples) for setup in setups}
