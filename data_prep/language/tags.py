"""Tags from captions (Liu 2024, supplement, section 3.1)."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping

from data_prep.datasets.class_names import normalize_class_name
from data_prep.language import wordnet
from data_prep.language.tokenization import STOP_WORDS, split_clauses, tokenize_text

# The supplement's Table 4, with VOC's spellings added. Each row is `class names: further synonyms`.
_SYNONYM_TABLE = """aeroplane, airplane: plane, jetliner; bicycle: bike;
    bird: parrot, duck, flamingo, swan, seagull, chicken; boat: ship; bottle; bus; car; cat; chair; cow;
    dining table; dog; horse; motorbike, motorcycle; person: man, men, woman, women, people, baby;
    potted plant: pot of plant, pot of flower; sheep; sofa, couch; train: train car;
    tv monitor, tv: television, monitor"""
VOC_CLASS_SYNONYMS = {
    normalize_class_name(name): tuple(map(str.strip, re.split("[,:]", row)))
    for row in _SYNONYM_TABLE.split(";")
    for name in row.partition(":")[0].split(",")
}
_MAX_COMPOUND_LENGTH = 3
# "pot of flower" also matches "flower pot" and "pot with a flower", as in the supplement's Figure 2.
_CONNECTIVES = ((), ("with",), ("with", "a"), ("of", "a"), ("in", "a"), ("in",))

Phrase = tuple[str, ...]  # Lemmatized tokens.


def get_class_synonyms(name: str) -> tuple[str, ...]:
    """Returns the row of Table 4 for a VOC class, or `(name,)` for any other class."""
    return VOC_CLASS_SYNONYMS.get(normalize_class_name(name), (name,))


def _lemmatize_tokens(tokens: Iterable[str]) -> Phrase:
    return tuple(map(wordnet.lemmatize_noun, tokens))


def _iterate_phrase_variants(text: str) -> Iterator[Phrase]:
    phrase = _lemmatize_tokens(tokenize_text(text))
    yield phrase
    if len(phrase) == 3 and phrase[1] == "of":
        for connective, (first, last) in itertools.product(_CONNECTIVES, itertools.permutations(phrase[::2])):
            yield (first, *connective, last)


def _list_related_terms(name: str, phrases: tuple[str, ...]) -> list[str]:
    """Returns Table 4's synonyms, or else the WordNet lemmas that usually denote the class or a hyponym."""
    if normalize_class_name(name) in VOC_CLASS_SYNONYMS:
        return list(get_class_synonyms(name))
    class_synset = wordnet.disambiguate_sense(name, phrases)
    if class_synset is None:
        return []
    return [
        wordnet.format_lemma(lemma)
        for synset in [class_synset, *wordnet.get_hyponyms(class_synset)]
        for lemma in synset.lemmas()
        if (dominant_synset := wordnet.disambiguate_sense(lemma.name()))
        and class_synset in wordnet.get_hypernym_closure(dominant_synset)
        and _is_usually_noun(lemma.name())
    ]


def _is_usually_noun(word: str) -> bool:
    noun_frequency, *other_frequencies = (wordnet.get_corpus_frequency(word, part) for part in "nva")
    return noun_frequency >= max(other_frequencies)


class CaptionTagger:
    """Finds the classes that a caption names. `class_queries` maps each class to the user's phrases."""

    def __init__(self, class_queries: Mapping[str, tuple[str, ...]]) -> None:
        self._class_names = list(class_queries)
        self._classes_by_phrase: dict[Phrase, set[str]] = {}
        for name, phrases in class_queries.items():
            for text in (name, *phrases, *_list_related_terms(name, phrases)):
                for phrase in _iterate_phrase_variants(text):
                    self._classes_by_phrase.setdefault(phrase, set()).add(name)
        # "train car" must not match `car`, even if `train` is not one of the classes.
        for text in itertools.chain(*VOC_CLASS_SYNONYMS.values()):
            self._classes_by_phrase.setdefault(_lemmatize_tokens(tokenize_text(text)), set())
        self._max_phrase_length = max(_MAX_COMPOUND_LENGTH, *map(len, self._classes_by_phrase))

    def __call__(self, caption: str) -> tuple[str, ...]:
        """Matches longer phrases first. A word inside a matched phrase is not matched again."""
        tags: set[str] = set()
        for clause in map(_lemmatize_tokens, split_clauses(caption)):
            is_matched = [False] * len(clause)
            for length in range(min(self._max_phrase_length, len(clause)), 0, -1):
                for start in range(len(clause) - length + 1):
                    span = slice(start, start + length)
                    if (
                        not any(is_matched[span])
                        and (classes := self._match_phrase(clause[span])) is not None
                    ):
                        tags |= classes
                        is_matched[span] = [True] * length
        return tuple(name for name in self._class_names if name in tags)

    def _match_phrase(self, phrase: Phrase) -> set[str] | None:
        """Returns the classes that `phrase` denotes, or None if it is not a known term or compound noun."""
        if phrase in self._classes_by_phrase:
            return self._classes_by_phrase[phrase]
        if len(phrase) == 1 or STOP_WORDS.intersection(phrase):
            return None
        compound_synsets = wordnet.get_weighted_synsets(" ".join(phrase))
        if not compound_synsets:
            return None
        # A compound matches the class of one of its words only as a hyponym: "sports car", but not "hot dog".
        return {
            name
            for word in phrase
            for name in self._classes_by_phrase.get((word,), ())
            for word_synset in itertools.islice(wordnet.get_weighted_synsets(word), 1)
            if any(word_synset in wordnet.get_hypernym_closure(synset) for synset in compound_synsets)
        }
