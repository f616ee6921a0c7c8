"""WordNet 3.0 through NLTK: loading, lemmatization and word sense disambiguation."""

import functools
import io
import os
import warnings
from collections.abc import Iterable
from typing import Any

from data_prep.errors import UserError
from data_prep.storage import files

Synset = Any

PERSON_SYNSET = "person.n.01"
_OFFENSIVE_USAGE_DOMAINS = ("obscenity.n.02", "disparagement.n.01", "ethnic_slur.n.01")
_SYSTEM_DIRECTORY = "/usr/share/wordnet"
_INSTALL_HINT = (
    "install Debian's wordnet-base, or set WNSEARCHDIR to a directory of WordNet 3.0 database files"
)
_LEXICOGRAPHER_FILE_COUNT = 45
_MIN_DOMINANT_FRACTION = 0.85  # A name is unambiguous if one sense has this fraction of its weight.
# WordNet's counts come from a small corpus, so each sense gets a pseudocount. It is larger if the name is
# the synset's first lemma, as "mouse" is for the input device.
_FIRST_LEMMA_PSEUDOCOUNT = 3.0
_OTHER_LEMMA_PSEUDOCOUNT = 0.3


@functools.cache
def load_wordnet() -> Any:
    """Returns NLTK's reader for $WNSEARCHDIR, the system's copy, or NLTK's copy, which is downloaded once."""
    import nltk  # Importing NLTK takes about one second.
    from nltk.corpus.reader import WordNetCorpusReader

    class MinimalReader(WordNetCorpusReader):
        """Reads neither `lexnames` nor the mapping between WordNet versions, which Debian omits."""

        def open(self, file: str) -> Any:
            if file != "lexnames":
                return super().open(file)
            return io.StringIO("".join(f"{index} topic 0\n" for index in range(_LEXICOGRAPHER_FILE_COUNT)))

        def map_wn(self, version: str = "") -> None:
            return None

    directory = os.environ.get("WNSEARCHDIR") or (
        _SYSTEM_DIRECTORY if os.path.isdir(_SYSTEM_DIRECTORY) else ""
    )
    try:
        # NLTK reads no file outside `nltk.data.path`.
        if directory:
            corpus_root = os.path.abspath(directory)
            nltk.data.path.append(corpus_root)
        else:
            cache_directory = str(files.get_cache_directory("nltk"))
            nltk.data.path.append(cache_directory)
            if not any(os.path.exists(f"{path}/corpora/wordnet.zip") for path in nltk.data.path):
                nltk.download("wordnet", cache_directory, quiet=True, print_error_to=io.StringIO())
            corpus_root = nltk.data.find("corpora/wordnet.zip/wordnet/")
        with warnings.catch_warnings(action="ignore"):  # NLTK warns that other languages are not loaded.
            return MinimalReader(corpus_root, None)
    except (LookupError, OSError) as error:
        cause = f"is not in {directory}" if directory else "is not installed"
        raise UserError(f"WordNet {cause}; {_INSTALL_HINT}") from error


@functools.lru_cache(maxsize=2**16)
def lemmatize_noun(word: str) -> str:
    """Returns the most frequent noun of which `word` is a form: "man" for "men", but "bus" for "bus"."""
    base_forms = load_wordnet()._morphy(word, "n")
    return max(base_forms, key=lambda form: (_count_occurrences(form, "n"), form != word), default=word)


def _count_occurrences(base_form: str, part_of_speech: str) -> float:
    return sum(lemma.count() + 0.1 for lemma in load_wordnet().lemmas(base_form, part_of_speech))


@functools.lru_cache(maxsize=2**16)
def get_corpus_frequency(word: str, part_of_speech: str) -> float:
    """Returns the smoothed count of `word`, in any form, as a noun ("n"), verb ("v") or adjective ("a")."""
    return sum(
        _count_occurrences(form, part_of_speech) for form in load_wordnet()._morphy(word, part_of_speech)
    )


@functools.lru_cache(maxsize=2**16)
def get_hypernym_closure(synset: Synset) -> frozenset[Synset]:
    """Returns `synset` and all its direct and indirect hypernyms."""
    hypernyms = synset.hypernyms() + synset.instance_hypernyms()
    return frozenset({synset}).union(*map(get_hypernym_closure, hypernyms))


def is_hyponym_of(synset: Synset, hypernym_name: str) -> bool:
    return any(hypernym.name() == hypernym_name for hypernym in get_hypernym_closure(synset))


@functools.lru_cache(maxsize=2**16)
def get_weighted_synsets(name: str) -> dict[Synset, float]:
    """Maps a noun's synsets to their weights, in descending order; only physical entities if it has any."""
    *modifiers, head = name.casefold().replace("_", " ").split() or [""]
    spellings = (
        "_".join([*modifiers, lemmatize_noun(head)]),
        "_".join([*modifiers, head]),
        "".join([*modifiers, head]),
    )
    lemmas: list[Any] = next(
        filter(None, (load_wordnet().lemmas(spelling, "n") for spelling in spellings)), []
    )
    physical_lemmas = [lemma for lemma in lemmas if is_hyponym_of(lemma.synset(), "physical_entity.n.01")]

    def compute_weight(lemma: Any) -> float:
        synset = lemma.synset()
        # A secondary sense that is slang or a person is figurative, such as "mouse" for a timid person.
        if lemma != lemmas[0] and (synset.usage_domains() or is_hyponym_of(synset, PERSON_SYNSET)):
            return _OTHER_LEMMA_PSEUDOCOUNT
        is_first_lemma = synset.lemmas()[0] == lemma
        return lemma.count() + (_FIRST_LEMMA_PSEUDOCOUNT if is_first_lemma else _OTHER_LEMMA_PSEUDOCOUNT)

    weights = {lemma.synset(): compute_weight(lemma) for lemma in physical_lemmas or lemmas}
    return dict(sorted(weights.items(), key=lambda item: -item[1]))


def disambiguate_sense(name: str, phrases: Iterable[str] = ()) -> Synset | None:
    """Returns the dominant synset of `name` among those consistent with `phrases`, or None."""
    weights = get_weighted_synsets(name)
    other_phrases = [phrase for phrase in phrases if phrase != name]
    phrase_hypernyms = {
        hypernym
        for phrase in other_phrases
        for synset in get_weighted_synsets(phrase)
        for hypernym in get_hypernym_closure(synset)
    }
    consistent_weights = {synset: weight for synset, weight in weights.items() if synset in phrase_hypernyms}
    # Phrases that match no sense suggest that the user does not mean WordNet's most frequent one.
    weights = consistent_weights or (weights if not other_phrases or len(weights) == 1 else {})
    top_synset = next(iter(weights), None)
    is_dominant = top_synset and weights[top_synset] >= _MIN_DOMINANT_FRACTION * sum(weights.values())
    return top_synset if is_dominant else None


def get_hyponyms(synset: Synset) -> list[Synset]:
    """Returns all direct and indirect hyponyms, except slang and offensive terms."""
    with warnings.catch_warnings(action="ignore"):  # NLTK warns when two paths reach the same synset.
        hyponyms = synset.closure(lambda parent: parent.hyponyms())
        return sorted(hyponym for hyponym in hyponyms if not hyponym.usage_domains())


def get_coordinate_terms(synset: Synset) -> list[Synset]:
    """Returns the other direct hyponyms of the direct hypernyms of `synset`."""
    return sorted({sibling for parent in synset.hypernyms() for sibling in parent.hyponyms()} - {synset})


def has_offensive_sense(term: str) -> bool:
    """Returns whether any sense of any word of `term` is an obscenity or a slur."""
    return any(
        domain.name() in _OFFENSIVE_USAGE_DOMAINS
        for word in term.split()
        for synset in load_wordnet().synsets(word, "n")
        for domain in synset.usage_domains()
    )


def format_lemma(lemma: Any) -> str:
    return lemma.name().replace("_", " ")
