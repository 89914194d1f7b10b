"""Hub networks against their own libraries, which must be installed, from the files onward."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image

import advprob_jax as ap
from benchmarks import samples
from benchmarks.markdown import table

MODELS = [
    "timm/resnet18.a1_in1k",
    "timm/resnet50.a1_in1k",
    "timm/densenet121.ra_in1k",
    "microsoft/resnet-50",
]


@torch.no_grad()
def their_logits(name: str, paths: list[Path]) -> np.ndarray:
    pictures = [Image.open(path).convert("RGB") for path in paths]
    if name.startswith("timm/"):
        import timm

        model = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
        prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        return torch.cat([model(prepare(picture)[None]) for picture in pictures]).numpy()
    import transformers

    model = transformers.AutoModelForImageClassification.from_pretrained(name).eval()
    prepare = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    return torch.cat([model(**prepare(p, return_tensors="pt")).logits for p in pictures]).numpy()


def main() -> None:
    paths, rows = sorted(samples.path("images/imagenette").glob("*/*")), []
    for name in MODELS:
        theirs, ours = their_logits(name, paths), ap.load_classifier(f"hf:{name}").logits(paths)
        same = (theirs.argmax(axis=1) == ours.argmax(axis=1)).sum()
        rows.append([f"`{name}`", f"{same} of {len(paths)}", f"{np.abs(theirs - ours).max():.0e}"])
    print(table(["Network", "Same top class", "Largest logit error"], rows))


if __name__ == "__main__":
    main()
