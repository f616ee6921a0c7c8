"""A local source: a directory with one subdirectory per query, such as the output of `webseg crawl`."""

import collections
import dataclasses
import functools
import os
from collections.abc import Iterable

from etils import epath

from data_prep.crawl.licences import resolve_allowed_licences
from data_prep.crawl.sources.base import SearchHit
from data_prep.datasets.class_names import (
    BACKGROUND,
    ClassQueries,
    build_class_list,
    match_classes,
    normalize_class_name,
)
from data_prep.datasets.dataset import Dataset, Record
from data_prep.datasets.manifest import MANIFEST
from data_prep.errors import require
from data_prep.importers.captions import find_captions
from data_prep.importers.crawls import read_crawl_dataset
from data_prep.importers.file_discovery import list_images
from data_prep.language import queries, tokenization
from data_prep.storage import files


def read_crawl_hits(directory: epath.Path) -> dict[str, SearchHit]:
    """Maps the base name of each image in a crawl's manifest to its search result; {} without a manifest.

    A base name is a content digest, so it identifies a file that the user has moved to another class.
    """
    if not (directory / MANIFEST).exists():
        return {}
    rows = (row for row in files.iterate_jsonl(directory / MANIFEST) if "licence" in row)
    return {os.path.basename(row["image"]): SearchHit.from_json(row) for row in rows}


class DirectorySource:
    """With `licences`, it offers only the images that a crawl's manifest lists with an allowed licence."""

    name = "folder"
    attribution_notice = ""

    def __init__(self, root: epath.Path, licences: Iterable[str] = ()) -> None:
        require(root.is_dir(), f"{root} is not a directory; check the path after `folder:`")
        self.root = root
        self.identifier = f"{self.name} {root}"  # Stored in journals.
        labelled_names = _list_labelled_names(root)
        require(bool(labelled_names), f"{root} has no subdirectory with images; create one for each class")
        if allowed_codes := resolve_allowed_licences(licences):
            labelled_names = [
                (label, name)
                for label, name in labelled_names
                if self._get_hit(name).licence in allowed_codes
            ]
            require(
                bool(labelled_names),
                f"{root} has no image with the licence {', '.join(allowed_codes)}, as recorded in the "
                "manifest of a crawl; omit --licence, or use another source",
            )
        self._names_by_label: dict[str, list[str]] = collections.defaultdict(list)
        for label, name in labelled_names:
            self._names_by_label[label].append(name)
        self.classes = build_class_list(
            sorted(self._names_by_label, key=lambda label: (normalize_class_name(label), label))
        )

    def build_dataset(self, class_queries: ClassQueries) -> Dataset:
        """Tags each class's images with it. The images in `background` have no class.

        A class has the subdirectories that match its name or a phrase, and the images whose caption matches
        a phrase that is a sentence.
        """
        classes = build_class_list(class_queries)
        names_by_class = dict(zip(classes[1:], self._match_labels(classes, class_queries), strict=True))
        for class_name, phrases in zip(classes[1:], class_queries.values(), strict=True):
            for phrase in phrases:
                if (
                    phrase != class_name
                    and queries.is_sentence(phrase)
                    and not self._find_label_images(phrase)
                ):
                    matches = map(self._search_captions, queries.relax_query(phrase, [class_name]))
                    names_by_class[class_name] += next(filter(None, matches), [])
        names_by_class[BACKGROUND] = [
            name
            for label, names in self._names_by_label.items()
            if normalize_class_name(label) == BACKGROUND
            for name in names
        ]
        root = str(self.root)
        records = (
            Record(name, files.Blob(os.path.join(root, name)), (class_name,), is_web_image=True)
            for class_name, names in names_by_class.items()
            for name in dict.fromkeys(names)
        )
        return Dataset(classes, tuple(records))

    def list_negative_records(self, class_queries: ClassQueries) -> list[list[Record]]:
        """Returns, for each subdirectory, its images that `build_dataset` omits. They have no tags."""
        used_names = {record.name for record in self.build_dataset(class_queries).records}
        root = str(self.root)
        return [
            [
                Record(name, files.Blob(os.path.join(root, name)), is_web_image=True)
                for name in sorted(names)
                if name not in used_names
            ]
            for _, names in sorted(self._names_by_label.items())
        ]

    def search_images(self, query: str) -> list[SearchHit]:
        """Returns the images of the subdirectory `query`, or else those whose caption has all its words."""
        return [
            dataclasses.replace(
                self._get_hit(name),
                source=self.name,
                id=name,
                url=os.path.join(self.root, name),
                description=self._captions_by_name.get(name, ""),
            )
            for name in self._find_label_images(query) or self._search_captions(query)
        ]

    def _match_labels(self, classes: tuple[str, ...], class_queries: ClassQueries) -> list[list[str]]:
        """Returns the image names of each foreground class in `classes`."""
        names_by_index: list[list[str]] = [[] for _ in classes]
        indices = match_classes(list(self._names_by_label), classes, class_queries)
        for index, names in zip(indices, self._names_by_label.values(), strict=True):
            names_by_index[index] += names
        return names_by_index[1:]

    def _find_label_images(self, query: str) -> list[str]:
        return self._match_labels((BACKGROUND, query), {})[0]

    def _search_captions(self, query: str) -> list[str]:
        matches = [self._names_by_stem.get(stem, set()) for stem in tokenization.extract_stems(query)]
        return sorted(set.intersection(*matches)) if matches else []

    def _get_hit(self, name: str) -> SearchHit:
        """Returns the search result from which an image was crawled, or an empty one."""
        return self._hits_by_base_name.get(os.path.basename(name)) or SearchHit(self.name, name, url="")

    @functools.cached_property
    def _hits_by_base_name(self) -> dict[str, SearchHit]:
        return read_crawl_hits(self.root)

    @functools.cached_property
    def _captions_by_name(self) -> dict[str, str]:
        captions_by_path = find_captions(self.root)
        root = str(self.root)
        paths = {name: os.path.join(root, name) for names in self._names_by_label.values() for name in names}
        return {name: captions_by_path[path] for name, path in paths.items() if path in captions_by_path}

    @functools.cached_property
    def _names_by_stem(self) -> dict[str, set[str]]:
        names_by_stem = collections.defaultdict(set)
        for name, caption in self._captions_by_name.items():
            for stem in tokenization.extract_stems(caption):
                names_by_stem[stem].add(name)
        return names_by_stem


def _list_labelled_names(root: epath.Path) -> list[tuple[str, str]]:
    """Returns (label, relative path) pairs. A label is a subdirectory's name, or a tag in the manifest."""
    if (root / MANIFEST).exists():
        records = read_crawl_dataset(root).records
        return [(tag, record.name) for record in records for tag in record.tags or (BACKGROUND,)]
    return [(name.partition("/")[0], name) for name in list_images(root) if "/" in name]
