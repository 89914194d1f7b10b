"""`advprob demo`."""

from pathlib import Path
from typing import Annotated, Any

import advprob_jax as ap
from advprob_jax.cli.options import option
from advprob_jax.cli.terminal import show, show_table

_KNOWN_DIGITS, _SIDE, _SHADES = 6, 16, " .:+#@"


def command(
    out: Annotated[Path | None, option("Keep the detector and a report here.", "DIR")] = None,
) -> None:
    """Train a small classifier on digits, fit a detector and show its verdicts, offline."""
    from advprob_jax.runtime.storage import check_replaceable

    if out:
        check_replaceable(out / "detector", "detector")
    train, val, sets = _images()
    show(f"Training a ResNet-8 on the digits 0 to {_KNOWN_DIGITS - 1}.", bold=True)
    classifier = ap.train("resnet8", train, val, epochs=12, batch_size=32, flip=False, resize=_SIDE)
    show("\nFitting a detector on those digits alone, for 5% false alarms.", bold=True)
    detector = ap.fit(classifier, train, val)

    results = {name: detector.score(images) for name, images in sets.items()}
    for name, result in results.items():
        show(f"\n{name.capitalize()}", bold=True)
        _show_verdicts(sets[name][:5], result)
    rows = [[name, str(len(r)), f"{r.is_ood.mean():.0%}"] for name, r in results.items()]
    show_table(["", "Images", "Flagged"], rows)
    if out:
        detector.save(out / "detector")
        ap.write_report(
            ap.evaluate(detector, sets.pop("held-out digits"), sets), out / "report.html"
        )
        show(f"Open {out / 'report.html'}, or run: advprob score {out / 'detector'} IMAGES")


def _images() -> tuple[Any, Any, dict[str, Any]]:
    """Return labelled training and validation digits, and three sets to judge, all 8×8 and grey."""
    import numpy as np
    from sklearn import datasets
    from sklearn.feature_extraction.image import extract_patches_2d

    digits: Any = datasets.load_digits()
    order = np.random.default_rng(0).permutation(len(digits.images))
    images, labels = (
        (digits.images[order, :, :, None] / 16).astype(np.float32),
        digits.target[order],
    )
    train, val, held_out = np.split(np.flatnonzero(labels < _KNOWN_DIGITS), [500, 860])
    photos = datasets.load_sample_images().images
    greys = [photo[::8, ::8].mean(axis=2) / 255 for photo in photos]
    patches = [extract_patches_2d(grey, (8, 8), max_patches=100, random_state=0) for grey in greys]
    sets = {
        "held-out digits": images[held_out],
        "unseen digits": images[labels >= _KNOWN_DIGITS],
        "photo patches": np.concatenate(patches)[..., None],
    }
    return (images[train], labels[train]), (images[val], labels[val]), sets


def _show_verdicts(images: Any, result: "ap.Result") -> None:
    def drawn(row: Any) -> str:
        return "".join(_SHADES[round(float(value) * (len(_SHADES) - 1))] * 2 for value in row)

    for rows in images[..., 0].swapaxes(0, 1):
        show("".join(map(drawn, rows)))
    shown = range(len(images))
    show("".join(f"class {result.prediction[i]}".center(16) for i in shown))
    show("".join(f"p = {result.p_value[i]:.3f}".center(16) for i in shown))
    show("".join(("FLAGGED" if result.is_ood[i] else "familiar").center(16) for i in shown))
