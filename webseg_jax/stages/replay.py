"""The caption stages of Liu 2024: tags for web images, and replay of old classes from the web."""

import dataclasses
import math
from collections.abc import Sequence

from data_prep.crawl.query_plan import CrawlRequest
from data_prep.datasets.class_names import ClassQueries
from data_prep.datasets.dataset import Dataset, Record, interleave_records
from data_prep.errors import require, require_choice
from data_prep.language import captions
from data_prep.language.settings import CaptionSettings
from data_prep.language.similarity import CaptionFilterSettings, are_captions_similar
from data_prep.language.tags import CaptionTagger, get_class_synonyms
from webseg_jax.stages.context import StageContext

# Pairs of a class name and the caption of a training image of that class.
ClassCaptions = tuple[tuple[str, str], ...]


@dataclasses.dataclass(frozen=True)
class ReplaySettings:
    # "captions" or "names": web search by stored captions or by class names. "data": the old training images.
    source: str = "captions"
    memory: int = 100  # M in the paper: the number of replayed images over all old classes.
    candidates_per_image: int = 20  # Search results to download per replayed image.
    export: bool = False  # Whether to store the captions in the saved model, for `webseg extend`.

    def __post_init__(self) -> None:
        require_choice("replay.source", self.source, ("captions", "names", "data", "none"))
        for name in ("memory", "candidates_per_image"):
            value = getattr(self, name)
            require(value >= 1, f"replay.{name} must be at least 1, got {value}")


def generate_captions(context: StageContext, dataset: Dataset, *, settings: CaptionSettings) -> Dataset:
    """Runs the captioner on the images that have no caption."""
    return captions.generate_missing_captions(dataset, context.directory, settings)


def assign_tags_from_captions(
    context: StageContext, web_dataset: Dataset, *, queries: ClassQueries
) -> Dataset:
    """Tags each image with the classes in its caption. Rejects it if those omit the queried class."""
    tagger = CaptionTagger(queries)

    def tag_record(record: Record) -> Record:
        tags = tagger(record.caption or "")
        if set(tags).isdisjoint(record.tags or ()):
            return record.replace(rejection_reason=f"the caption omits the queried class: {record.caption}")
        return record.replace(tags=tags)

    return Dataset.from_records(web_dataset.classes, map(tag_record, web_dataset.records))


def select_replay_captions(
    context: StageContext, dataset: Dataset, *, queries: ClassQueries
) -> list[list[str]]:
    """Returns the distinct [class name, caption] pairs in which the caption mentions a tag of its image."""
    tagger = CaptionTagger(queries)
    pairs = dict.fromkeys(
        (class_name, record.caption or "")
        for record in dataset.records
        for class_name in record.tags or ()
        if class_name in queries
    )
    return [[class_name, caption] for class_name, caption in pairs if class_name in tagger(caption)]


def build_replay_requests(
    classes: Sequence[str], class_captions: ClassCaptions, settings: ReplaySettings
) -> list[CrawlRequest]:
    """Returns one request per stored caption of each class, or one for its name if it has no caption.

    `settings.memory` is divided equally among `classes`, and limits the number of captions per class.
    """
    images_per_class = math.ceil(settings.memory / len(classes))
    class_captions = class_captions if settings.source == "captions" else ()
    requests = []
    for class_name in classes:
        stored_captions = [caption for name, caption in class_captions if name == class_name]
        queries = stored_captions[:images_per_class] or [class_name]
        image_count = settings.candidates_per_image * math.ceil(images_per_class / len(queries))
        requests += [
            CrawlRequest(
                class_name,
                (query,),
                image_count,
                required_terms=get_class_synonyms(class_name),
                allow_shortfall=True,
            )
            for query in queries
        ]
    return requests


def select_replay_images(
    context: StageContext,
    candidates: Dataset,
    *,
    searches: list[tuple[str, str, list[str]]],
    new_class_queries: ClassQueries,
    memory_size: int,
    settings: CaptionFilterSettings,
) -> Dataset:
    """Selects at most `memory_size` candidates, round-robin over the classes and each class's searches.

    Each of `searches` is a class name, a query, and the digests of the results in rank order. If
    `settings.threshold` is positive, a candidate is rejected if its caption is dissimilar to the query, or
    mentions a new class: replayed images are the negatives of the new classes.
    """
    records_by_digest = {record.digest: record for record in candidates.records}
    new_class_tagger = CaptionTagger(new_class_queries) if settings.threshold > 0 else None

    def passes_caption_filter(query: str, caption: str) -> bool:
        if new_class_tagger is None:
            return True
        return are_captions_similar(query, caption, settings) and not new_class_tagger(caption)

    results_by_class: dict[str, list[list[Record]]] = {}
    rejected_by_digest = {}
    for class_name, query, digests in searches:
        accepted_records = []
        for record in filter(None, map(records_by_digest.get, digests)):
            if passes_caption_filter(query, record.caption or ""):
                accepted_records.append(record)
            else:
                reason = f"query: {query}; caption: {record.caption}"
                rejected_by_digest[record.digest] = record.replace(rejection_reason=reason)
        results_by_class.setdefault(class_name, []).append(accepted_records)

    class_rankings = (interleave_records(results, memory_size) for results in results_by_class.values())
    selected_records = interleave_records(class_rankings, memory_size)
    # An image that one search rejected can be selected by another.
    for record in selected_records:
        rejected_by_digest.pop(record.digest, None)
    return Dataset(candidates.classes, selected_records, tuple(rejected_by_digest.values()))
