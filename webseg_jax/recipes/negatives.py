"""Images that probably show no class, from other subdirectories of `folder:` sources and from a search."""

import itertools
from collections.abc import Sequence

from etils import epath

from data_prep.crawl.sources import DirectorySource
from data_prep.datasets.dataset import Dataset, Record
from data_prep.datasets.validation import add_content_digests
from webseg_jax.paths import CRAWL_DIRECTORY, NEGATIVES_DIRECTORY
from webseg_jax.pipeline.graph import Pipeline, StageInput, StageOutput, apply_function
from webseg_jax.pipeline.run_inputs import RunInputs
from webseg_jax.recipes import ingestion


def load_negative_images(
    pipeline: Pipeline, inputs: RunInputs, image_count: int
) -> StageOutput[Dataset] | None:
    """Returns up to `image_count` validated images, or None if no --source can supply any.

    The records have no tags, because an image may show a class after all. The dataset may be empty.
    Call it after `ingestion.load_training_datasets`: the search requires the completed crawl of the classes.
    """
    if image_count <= 0:
        return None
    local_records = _sample_directory_sources(inputs, image_count)
    if not local_records and not inputs.needs_crawl:
        return None
    crawled_records: StageInput[list[Record]] = []
    if inputs.needs_crawl:
        crawl_count = image_count - min(len(local_records), image_count // 2)
        crawled_records = apply_function(_crawl_negatives, pipeline.workdir, inputs, crawl_count)
    dataset = apply_function(_build_dataset, inputs.classes, crawled_records, local_records, image_count)
    return ingestion.add_validation_stage(
        pipeline, "negatives", dataset, inputs.classes, exclusion_index=inputs.exclusion_index
    )


def _sample_directory_sources(inputs: RunInputs, image_count: int) -> list[Record]:
    """Returns up to `image_count` images of the subdirectories that match no class, in round-robin order."""
    queries = inputs.get_queries(inputs.classes[1:])
    groups = [group for source in inputs.directory_sources for group in source.list_negative_records(queries)]
    records = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*groups)))
    return list(dict.fromkeys(records))[:image_count]


def _crawl_negatives(workdir: epath.Path, inputs: RunInputs, image_count: int) -> list[Record]:
    services = [source for source in inputs.open_sources() if not isinstance(source, DirectorySource)]
    crawler = ingestion.create_crawler(workdir / CRAWL_DIRECTORY, services, inputs)
    all_queries = inputs.get_queries(inputs.classes[1:])
    return crawler.crawl_negatives(inputs.queries, all_queries, workdir / NEGATIVES_DIRECTORY, image_count)


def _build_dataset(
    classes: tuple[str, ...], crawled: Sequence[Record], local: Sequence[Record], image_count: int
) -> Dataset:
    """The `local` records also replace those that the search did not supply."""
    return add_content_digests(Dataset(classes, (*crawled, *local)[:image_count]), False)
