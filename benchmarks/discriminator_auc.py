"""Scores a run's discriminator: python -m benchmarks.discriminator_auc WORKDIR WEB ORIGINS [--clean DATA]

For each class that it was not trained on, prints the AUC for detecting the web images that come from VOC.
With --clean, also prints the AUC for original against downscaled and recompressed images, where 0.5 means
that compression does not affect the score.
"""

import argparse
import csv
import tempfile

import numpy as np
import scipy.stats

import webseg_jax
from benchmarks.accuracy import encode_compressed_image
from data_prep.datasets import validation
from data_prep.datasets.dataset import Dataset
from data_prep.importers import import_dataset
from data_prep.storage import files
from webseg_jax.config import parse_settings
from webseg_jax.paths import SWEEP_POINTS_DIRECTORY
from webseg_jax.settings import EngineSettings, InputSettings
from webseg_jax.stages.discriminator import compute_domain_logits


def compute_auc(positive_scores: list[float], negative_scores: list[float]) -> float:
    pair_count = len(positive_scores) * len(negative_scores)
    return scipy.stats.mannwhitneyu(positive_scores, negative_scores).statistic / pair_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workdir")
    parser.add_argument("web")
    parser.add_argument("origins", help="a CSV file with the columns `image` and `origin`")
    parser.add_argument("--clean", metavar="DATA", help="images with little JPEG compression")
    arguments = parser.parse_args()
    workdir = files.resolve_path(arguments.workdir)
    results = files.read_json(workdir / "results.json")
    config = files.read_json(workdir / "config.json")
    # The stage directories of a sweep's point are relative to the sweep's work directory.
    root = workdir.parent.parent if workdir.parent.name == SWEEP_POINTS_DIRECTORY else workdir
    (stage,) = (stage for stage in results["stages"] if stage["name"] == "discriminator")
    model = webseg_jax.load(root / stage["folder"])
    view = parse_settings(InputSettings, config["discriminator"]["input"]).fixed_views[0]

    def compute_logits_by_name(dataset: Dataset) -> dict[str, float]:
        dataset = validation.add_content_digests(dataset, keep_masks=False)
        logits = compute_domain_logits(model, dataset, view, EngineSettings())
        return {record.name: logit for record, logit in zip(dataset.records, logits, strict=True)}

    with open(arguments.origins, newline="") as file:
        voc_names = {row["image"] for row in csv.DictReader(file) if row["origin"].startswith("voc")}
    web_dataset = import_dataset(arguments.web)
    aucs = {}
    for class_name in (name for task in results["tasks"][1:] for name in task):
        logits = compute_logits_by_name(web_dataset.filter_by_tags([class_name]))
        aucs[class_name] = compute_auc(
            [logit for name, logit in logits.items() if name in voc_names],
            [logit for name, logit in logits.items() if name not in voc_names],
        )
    print(*(f"{name} {auc:.2f}," for name, auc in aucs.items()), f"mean AUC {np.mean([*aucs.values()]):.3f}")

    if arguments.clean:
        clean_dataset = import_dataset(arguments.clean).sample_evenly(100)
        with tempfile.TemporaryDirectory() as directory:
            for index, record in enumerate(clean_dataset.records):
                files.write_bytes(
                    files.resolve_path(directory) / f"{index}.jpg", encode_compressed_image(record)
                )
            compressed_logits = compute_logits_by_name(import_dataset(directory))
        auc = compute_auc([*compute_logits_by_name(clean_dataset).values()], [*compressed_logits.values()])
        print(f"clean against compressed: {auc:.3f}")


if __name__ == "__main__":
    main()
