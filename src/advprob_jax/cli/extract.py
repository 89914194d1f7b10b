"""`advprob extract`."""

import logging
from typing import Annotated

import advprob_jax as ap
from advprob_jax.cli import options
from advprob_jax.cli.options import option


@options.including(options.hosts, "is_first_host")
def command(
    is_first_host: bool,
    detector: options.Detector,
    images: options.Images,
    out: Annotated[str, option("A folder, or a URL such as gs://BUCKET/NAME.", "DIR")],
    embeddings: Annotated[
        bool, option("Add each image's embedding.", None, "--embeddings")
    ] = False,
    shard_size: Annotated[int | None, option("Images per file.", "N")] = None,
) -> None:
    """Write signatures as a Parquet data set. The same command again resumes."""
    fitted = ap.load_detector(detector)
    extraction = ap.extract(fitted, images, out, embeddings=embeddings, shard_size=shard_size)
    if is_first_host:
        logging.getLogger(__name__).info("%s holds all %d signatures.", out, len(extraction))
