"""Scores tags from captions, and the caption filter.

    python -m benchmarks.language CAPTIONS LABELS

CAPTIONS is JSON Lines with `image` and `caption`. LABELS is a CSV file with the columns `image`, `origin` and
`shows`. Only its rows from VOC are used, because only they list every class in an image.
"""

import argparse
import csv
import itertools
import random
import statistics
from collections.abc import Mapping
from typing import Any

from etils import epath
from tabulate import tabulate

from data_prep.importers import voc
from data_prep.language.similarity import CaptionFilterSettings, are_captions_similar
from data_prep.language.tags import CaptionTagger
from data_prep.storage import files

_PAIR_COUNT = 100_000


def read_labels(path: str) -> dict[str, set[str]]:
    with open(path, newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["origin"].startswith("voc")]
    return {row["image"]: set(row["shows"].split()) for row in rows}


def score_tags(captions: Mapping[str, str], labels: Mapping[str, set[str]]) -> dict[str, float]:
    """Returns the micro-averaged precision, recall and F1 score."""
    tagger = CaptionTagger(dict.fromkeys(voc.CLASSES[1:], ()))
    predictions = {name: set(tagger(caption)) for name, caption in captions.items()}
    true_positive_count = sum(len(tags & labels[name]) for name, tags in predictions.items())
    predicted_count = sum(map(len, predictions.values()))
    label_count = sum(len(labels[name]) for name in predictions)
    return {
        "precision": true_positive_count / predicted_count,
        "recall": true_positive_count / label_count,
        "F1": 2 * true_positive_count / (predicted_count + label_count),
    }


def score_filter(
    captions: Mapping[str, str], labels: Mapping[str, set[str]], descriptor: str
) -> dict[str, Any]:
    """Returns the fraction of caption pairs that pass, for images with and without a common class."""
    settings = CaptionFilterSettings(descriptor=descriptor)
    results_by_overlap: dict[bool, list[bool]] = {True: [], False: []}
    for first, second in random.Random(0).sample(list(itertools.combinations(captions, 2)), _PAIR_COUNT):
        is_similar = are_captions_similar(captions[first], captions[second], settings)
        results_by_overlap[bool(labels[first] & labels[second])].append(is_similar)
    return {
        "descriptor": descriptor,
        "pass rate, common class": statistics.fmean(results_by_overlap[True]),
        "pass rate, no common class": statistics.fmean(results_by_overlap[False]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("captions", metavar="CAPTIONS")
    parser.add_argument("labels", metavar="LABELS")
    arguments = parser.parse_args()
    labels = read_labels(arguments.labels)
    rows = files.read_jsonl(epath.Path(arguments.captions))
    captions_by_name = {"/".join(row["image"].split("/")[-2:]): row["caption"] for row in rows}
    captions = {name: captions_by_name[name] for name in labels}
    print(tabulate([{"images": len(captions)} | score_tags(captions, labels)], "keys", floatfmt=".3f"))
    scores = [score_filter(captions, labels, descriptor) for descriptor in ("weighted", "released")]
    print(tabulate(scores, "keys", floatfmt=".3f"))


if __name__ == "__main__":
    main()
