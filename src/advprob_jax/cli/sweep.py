"""`advprob sweep`."""

from typing import Annotated

import advprob_jax as ap
from advprob_jax.cli import options
from advprob_jax.cli.options import option
from advprob_jax.cli.terminal import show_table


@options.including(options.hosts, "is_first_host")
@options.including(options.classifier, "load")
def command(
    load: options.Load,
    is_first_host: bool,
    val: options.Val,
    id: options.Id,
    ood: Annotated[list[str], option("An OOD set. May be repeated.", "IMAGES")],
    epsilons: Annotated[str, option("Values and START:STOP:STEP ranges, with commas.", "LIST")],
    out: Annotated[str, option("A folder or URL for the table and plots.", "DIR")],
    train: options.Train = None,
    outliers: options.Outliers = None,
    signatures: Annotated[bool, option("Add every image's rows.", None, "--signatures")] = False,
    precision: options.Precision = "float32",
    seed: options.Seed = 0,
) -> None:
    """Evaluate AdvProb at many epsilons. The same command again resumes."""
    from advprob_jax.evaluation.sets import IN_DISTRIBUTION, short_names

    table = ap.sweep(
        load(),
        train,
        val,
        id=id,
        ood=dict(zip(short_names(ood, "set"), ood, strict=True)),
        epsilons=epsilons,
        out=out,
        outliers=outliers,
        signatures=signatures,
        precision=precision,
        seed=seed,
    )
    columns = (table[name] for name in ("set", "epsilon", "auroc_advprob", "auroc_preprocessing"))
    rows = [
        [name, f"{epsilon:g}", *(f"{100 * area:.1f}" for area in areas)]
        for name, epsilon, *areas in zip(*columns, strict=True)
        if name != IN_DISTRIBUTION
    ]
    if is_first_host:
        show_table(["OOD set", "Epsilon", "AUROC,\nAdvProb", "AUROC, input\npreprocessing"], rows)
