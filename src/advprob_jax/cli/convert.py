"""`advprob convert`."""

import logging
from pathlib import Path
from typing import Annotated, Any

from advprob_jax.cli import options
from advprob_jax.cli.options import option


@options.including(options.classifier, "load")
def command(load: Any, out: Annotated[Path, option("The folder to save.", "CLASSIFIER")]) -> None:
    """Turn a PyTorch checkpoint into a classifier folder, without torch."""
    classifier = load()
    classifier.save(out)
    message = "Saved a %s with %d classes to %s.\nPreprocessing: %s."
    arguments = classifier.name, classifier.classes, out, classifier.preprocessing
    logging.getLogger(__name__).info(message, *arguments)
