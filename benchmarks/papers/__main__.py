"""Rebuild the papers' tables and figures. A run that was stopped resumes from its cache."""

import argparse
import logging
import os
from pathlib import Path

from benchmarks.markdown import DOCS, publish
from benchmarks.papers.figures import FIGURES
from benchmarks.papers.setups import choose_setups
from benchmarks.papers.study import Sizes, Study
from benchmarks.papers.tables import TABLES


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.papers", description=__doc__)
    add, everything = parser.add_argument, [*TABLES, *FIGURES]
    add("names", nargs="*", help=f"any of {', '.join(everything)}; by default, all")
    add("--full", action="store_true", help="fetch the whole named sets in place of the samples")
    add("--checkpoint", action="append", default=[], help="such as resnet-cifar100=PRESET:PATH")
    add("--only", action="append", help="a classifier, such as densenet-cifar10")
    add("--probed", type=int, help="images per OOD set for the costly methods (300; --full: all)")
    add("--attacked", type=int, help="images per attack (80; --full: 1000)")
    add("--out", type=Path, default=Path("results"), help="for the tables, figures and cache")
    add("--publish", action="store_true", help="also rewrite them in docs/")
    arguments = parser.parse_args()
    data = Path(os.environ["ADVPROB_DATA"]) if "ADVPROB_DATA" in os.environ else None
    if not (data or arguments.full):
        parser.error("set ADVPROB_DATA to the samples' folder, or give --full")
    setups = choose_setups(data, arguments.checkpoint, is_full=arguments.full)
    if unknown := {*arguments.names} - {*everything} or {*(arguments.only or [])} - {*setups}:
        parser.error(f"unknown: {', '.join(unknown)}")
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%X", force=True)
    logging.getLogger("advprob_jax").setLevel(logging.INFO)

    usual = Sizes(30_000, 1000) if arguments.full else Sizes(300, 80)
    sizes = Sizes(arguments.probed or usual.probed, arguments.attacked or usual.attacked)
    cache = arguments.out / "cache"
    studies = {name: Study(setups[name], sizes, cache) for name in arguments.only or setups}
    for name in arguments.names or everything:
        if name in TABLES:
            print(f"{name}\n\n{(text := TABLES[name](studies))}", flush=True)
            (arguments.out / f"{name}.md").write_text(text, "utf-8")
            if arguments.publish:
                publish(name, text)
        else:
            figure = FIGURES[name](studies)
            for folder in [arguments.out] + [DOCS / "figures"] * arguments.publish:
                figure.savefig(folder / f"{name}.png", dpi=100)


if __name__ == "__main__":
    main()
