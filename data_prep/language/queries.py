"""Search queries: expansion of a class name, queries for negatives, and relaxation of a sentence."""

import itertools
from collections.abc import Iterable

from data_prep.datasets.class_names import BACKGROUND, ClassQueries, match_classes
from data_prep.errors import UserError
from data_prep.language import wordnet
from data_prep.language.tokenization import extract_content_words, extract_stems, tokenize_text

_MAX_PHRASE_WORD_COUNT = 3
_RELAXED_WORD_COUNTS = (8, 4, 3, 2, 1)
_NEGATIVE_QUERY_COUNT = 6
_MAX_SIBLING_QUERY_COUNT = 3
_SCENE_QUERIES = ("street", "living room", "landscape", "kitchen", "garden", "beach", "office", "forest")


def expand_query(name: str, phrases: tuple[str, ...], max_count: int = 6) -> list[str] | None:
    """Returns synonyms and hyponyms of `name`, most frequent first, or None if its sense is ambiguous.

    An ambiguous term is combined with `name`, as in "boxer dog".
    """
    synset = wordnet.disambiguate_sense(name, phrases)
    if synset is None:
        return None if wordnet.get_weighted_synsets(name) else []
    if wordnet.is_hyponym_of(synset, wordnet.PERSON_SYNSET):
        return []  # WordNet classifies people by religion and origin, not by appearance.
    hyponyms = sorted(
        wordnet.get_hyponyms(synset),
        key=lambda hyponym: -sum(lemma.count() + 1 for lemma in hyponym.lemmas()),
    )
    synonyms = [
        lemma
        for lemma in synset.lemmas()
        if lemma.count() and wordnet.disambiguate_sense(lemma.name()) == synset
    ]
    phrase_token_sets = {frozenset(tokenize_text(phrase)) for phrase in (name, *phrases)}
    terms: list[str] = []
    for lemma in [*synonyms, *(hyponym.lemmas()[0] for hyponym in hyponyms[: 3 * max_count])]:
        term = wordnet.format_lemma(lemma)
        is_ambiguous = wordnet.disambiguate_sense(term) != lemma.synset()
        if is_ambiguous and set(tokenize_text(name)).isdisjoint(tokenize_text(term)):
            term = f"{term} {name}"
        if frozenset(tokenize_text(term)) not in phrase_token_sets and term not in terms:
            terms.append(term)
    return terms[:max_count]


def list_negative_queries(class_queries: ClassQueries) -> list[str]:
    """Returns queries for images that probably show no class: sibling concepts, then ordinary scenes.

    Without WordNet, it returns only scenes.
    """
    class_phrases = [phrase for phrases in class_queries.values() for phrase in phrases]
    try:
        sibling_lists = [_list_sibling_terms(name, class_queries) for name in class_queries]
    except UserError:
        sibling_lists = []
    interleaved_terms = filter(None, itertools.chain(*itertools.zip_longest(*sibling_lists)))
    siblings = list(dict.fromkeys(interleaved_terms))[:_MAX_SIBLING_QUERY_COUNT]
    scenes = [scene for scene in _SCENE_QUERIES if not _contains_any_phrase(scene, class_phrases)]
    return list(dict.fromkeys([*siblings, *scenes]))[:_NEGATIVE_QUERY_COUNT]


def _list_sibling_terms(name: str, class_queries: ClassQueries) -> list[str]:
    """Returns common, unambiguous terms for the coordinate terms of `name`, most frequent first.

    Those of its direct hypernyms follow, because "cat" has only "big cat". An unusable concept, such as
    "canine", is replaced by its direct hyponyms. No result is a synonym, a hyponym or a hypernym of a class
    in `class_queries`.
    """
    synset = next(iter(_list_class_senses(name, class_queries[name])), None)
    if synset is None or _is_person_or_body_part(synset):
        return []
    class_phrases = [phrase for phrases in class_queries.values() for phrase in phrases]
    class_senses = {
        sense
        for phrases in class_queries.values()
        for phrase in phrases
        for sense in _list_class_senses(phrase, phrases)
    }
    class_hypernyms = frozenset().union(*map(wordnet.get_hypernym_closure, class_senses))

    def get_term(candidate: wordnet.Synset) -> str:
        return wordnet.format_lemma(candidate.lemmas()[0])

    def is_usable(candidate: wordnet.Synset) -> bool:
        term = get_term(candidate)
        return (
            candidate.lemmas()[0].count() > 0
            and candidate not in class_hypernyms
            and class_senses.isdisjoint(wordnet.get_hypernym_closure(candidate))
            and not _contains_any_phrase(term, class_phrases)
            and not _is_person_or_body_part(candidate)
            and not wordnet.has_offensive_sense(term)
            and wordnet.disambiguate_sense(term) == candidate
            and wordnet.get_corpus_frequency(term, "a") <= wordnet.get_corpus_frequency(term, "n")
        )

    terms: list[str] = []
    for concepts in ([synset], synset.hypernyms()):
        candidates = {
            candidate
            for concept in concepts
            for sibling in wordnet.get_coordinate_terms(concept)
            for candidate in ([sibling] if is_usable(sibling) else filter(is_usable, sibling.hyponyms()))
        }
        terms += map(get_term, sorted(candidates, key=lambda c: (-c.lemmas()[0].count(), c.name())))
    return terms


def _is_person_or_body_part(synset: wordnet.Synset) -> bool:
    return any(wordnet.is_hyponym_of(synset, name) for name in (wordnet.PERSON_SYNSET, "body_part.n.01"))


def _list_class_senses(name: str, phrases: tuple[str, ...]) -> list[wordnet.Synset]:
    """Returns the dominant sense of `name`, or else all its senses, most frequent first."""
    synset = wordnet.disambiguate_sense(name, phrases)
    return [synset] if synset else list(wordnet.get_weighted_synsets(name))


def _contains_any_phrase(query: str, phrases: Iterable[str]) -> bool:
    """Returns whether `query`, or one of its words, matches one of `phrases` as a class name does."""
    targets = (BACKGROUND, *phrases)
    return any(match_classes([text], targets)[0] for text in (query, *query.split()))


def relax_query(query: str, required_terms: Iterable[str] = ()) -> list[str]:
    """Returns successively shorter queries for a sentence, or the normalized `query` for a short phrase.

    Search services require every word to match, so a whole sentence rarely has results. The first query has
    the content words, and the last has those in `required_terms`, or one word.
    """
    tokens = tokenize_text(query)
    content_words = extract_content_words(query)
    if not content_words or len(content_words) == len(tokens) <= _MAX_PHRASE_WORD_COUNT:
        return [" ".join(tokens)] if tokens else []
    required_words = {
        word + suffix for word in tokenize_text(" ".join(required_terms)) for suffix in ("", "s", "es")
    }
    # Words are removed from the end of this list: verbs first, and then in reverse sentence order.
    by_priority = sorted(content_words, key=lambda w: (w not in required_words, w.endswith(("ing", "ed"))))
    min_word_count = max(len(required_words.intersection(content_words)), 1)
    word_counts = {max(min(count, len(content_words)), min_word_count) for count in _RELAXED_WORD_COUNTS}
    return [
        " ".join(word for word in content_words if word in by_priority[:word_count])
        for word_count in sorted(word_counts, reverse=True)
    ]


def is_sentence(query: str) -> bool:
    return relax_query(query) != [" ".join(tokenize_text(query))]


def compute_jaccard_similarity(first: str, second: str) -> float:
    """Returns |A & B| / |A | B|, where A and B are the sets of stems of the two texts."""
    first_stems = extract_stems(first)
    second_stems = extract_stems(second)
    return len(first_stems & second_stems) / max(len(first_stems | second_stems), 1)
