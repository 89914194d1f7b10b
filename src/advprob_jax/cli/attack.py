"""`advprob attack`."""

import logging
from typing import Annotated

from advprob_jax.cli import options
from advprob_jax.cli.options import option


@options.including(options.classifier, "load")
def command(
    load: options.Load,
    images: options.Images,
    attack: Annotated[str, option("fgsm, bim, deepfool or cw.", "NAME")],
    out: Annotated[str, option("For `images`, `labels` and `success`.", "FILE.npz")],
) -> None:
    """Attack images, away from their labels or else from their predictions."""
    from advprob_jax.classifiers.labels import class_indices
    from advprob_jax.data.numpy_files import write_npz
    from advprob_jax.data.opening import open_images
    from advprob_jax.errors import InputError
    from advprob_jax.probes.attacks import attack_batches, check_attack
    from advprob_jax.runtime.locations import Location
    from advprob_jax.runtime.tables import check_output

    check_attack(attack)
    place, source = check_output(out, ".npz"), open_images(images)
    if place.path in (Location.of(name).path for name in (images, images.rpartition("[")[0])):
        raise InputError(f"Writing to {out} would destroy the images. Use another --out.")
    classifier = load()
    batches = attack_batches(classifier, source, class_indices(classifier, source), attack)
    success = write_npz(place, map(vars, batches), (len(source), *classifier.framing.shape))[
        "success"
    ]
    logging.getLogger(__name__).info(
        "%d of %d images are misclassified.", success.sum(), len(success)
    )
