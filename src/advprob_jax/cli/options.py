"""The arguments and options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import advprob_jax as ap
from advprob_jax.errors import InputError

Command = Callable[..., None]
Load = Callable[[], "ap.Classifier"]


def option(text: str, metavar: str | None = None, *names: str) -> Any:
    return Option(*names, help=text, metavar=metavar)


Detector = Annotated[str, Argument(metavar="DETECTOR", help="A folder that `fit` saved.")]
Images = Annotated[str, Argument(metavar="IMAGES", help="A file, folder, archive or data set.")]
Train = Annotated[str | None, option("In-distribution images for the class statistics.", "IMAGES")]
Val = Annotated[
    str, option("In-distribution images that the classifier never trained on.", "IMAGES")
]
Outliers = Annotated[
    list[str] | None,
    option("Images, synthetic[:KINDS], fgsm, bim, deepfool or cw. May be repeated.", "OUTLIERS"),
]
Id = Annotated[str, option("In-distribution images that nothing was fitted on.", "IMAGES")]
Precision = Annotated[str, option("float32, or mixed for a GPU's or TPU's bfloat16.", "NAME")]
Seed = Annotated[int, Option(min=0, help="For everything random.", metavar="N")]


def including(group: Callable[..., Any], name: str) -> Callable[[Command], Command]:
    """Give a command the parameters of `group` in place of `name`, which gets `group`'s result."""
    added = inspect.signature(group).parameters

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**given: Any) -> None:
            result = group(**{key: given.pop(key) for key in added})
            command(**given, **{name: result})

        own = [p for p in inspect.signature(command).parameters.values() if p.name != name]
        first = [p for p in added.values() if p.default is p.empty]
        merged = [*first, *own, *(p for p in added.values() if p not in first)]
        keywords = [p.replace(kind=p.KEYWORD_ONLY) for p in merged]
        vars(run)["__signature__"] = inspect.Signature(keywords)
        run.__annotations__ = {p.name: p.annotation for p in merged}
        return run

    return decorate


def classifier(
    source: Annotated[
        str, Argument(metavar="CLASSIFIER", help="A checkpoint, converted folder or hf:OWNER/NAME.")
    ],
    preprocess: Annotated[
        str | None, option("odin, imagenet, openood-cifar10 or openood-cifar100.", "PRESET")
    ] = None,
    mean: Annotated[str | None, option("In place of a preset, for [0, 1] pixels.", "R,G,B")] = None,
    std: Annotated[str | None, option("The deviation that goes with --mean.", "R,G,B")] = None,
    resize: Annotated[str | None, option("The shorter side, or an exact size.", "N|HxW")] = None,
    crop: Annotated[int | None, option("The central square that is kept.", "N")] = None,
    interpolation: Annotated[
        str | None, option("A Pillow filter, such as bicubic.", "NAME")
    ] = None,
    class_names: Annotated[Path | None, option("A UTF-8 file, one class a line.", "FILE")] = None,
    weights: Annotated[str | None, option("Which of several networks, such as ema.", "KEY")] = None,
    check: Annotated[str | None, option("`images` and `logits` to reproduce.", "FILE.npz")] = None,
) -> Load:
    """Return a function that loads the classifier, so that cheap checks can come first."""
    sides = _numbers("--resize", resize and resize.lower(), int, "x", (1, 2), "256 or 224x224")
    settings = {
        "preprocess": preprocess,
        "mean": _numbers("--mean", mean, float, ",", (1, 3), "0.485,0.456,0.406"),
        "std": _numbers("--std", std, float, ",", (1, 3), "0.229,0.224,0.225"),
        "resize": sides[0] if sides and len(sides) == 1 else sides,
        "crop": crop,
        "interpolation": interpolation,
        "class_names": class_names and _lines(class_names),
        "weights": weights,
        "check": check,
    }
    return lambda: ap.load_classifier(source, **settings)


def hosts(
    coordinator: Annotated[
        str | None, option("Host 0. Not needed on a TPU pod or under Slurm.", "ADDRESS:PORT")
    ] = None,
    hosts: Annotated[int | None, option("How many hosts run this command.", "N")] = None,
    host: Annotated[int | None, option("This host's number, from 0.", "N")] = None,
) -> bool:
    """Join the other hosts, if there are any, and return whether this is the first."""
    from advprob_jax.runtime.hosts import is_first_host, is_in_cluster

    if (coordinator, hosts, host) != (None, None, None) or is_in_cluster():
        ap.join_hosts(coordinator, hosts, host)
    return is_first_host()


def _numbers(
    name: str, text: str | None, kind: type, separator: str, counts: tuple[int, ...], example: str
) -> tuple[Any, ...] | None:
    if text is None:
        return None
    try:
        values = tuple(map(kind, text.strip("()[] ").split(separator)))
    except ValueError:
        values = ()
    if len(values) not in counts:
        raise InputError(f"{name} is written like {example}, not {text!r}.")
    return values


def _lines(path: Path) -> list[str]:
    try:
        return [line.strip() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as that.") from error
