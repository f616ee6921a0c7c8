"""The caption filter of Liu 2024, which compares the nouns of two captions through WordNet."""

import collections
import dataclasses
import functools
import itertools
import math

from data_prep.errors import require, require_choice
from data_prep.language import wordnet
from data_prep.language.tokenization import STOP_WORDS, split_clauses

SparseVector = dict[object, float]

# In WordNet's corpus, the most frequent senses of these nouns are a group, a factory, a proctor and so on.
_SYNSET_OVERRIDES = {
    "people": wordnet.PERSON_SYNSET,
    "plant": "plant.n.02",
    "monitor": "monitor.n.04",
    "bike": "bicycle.n.01",
    "tv": "television_receiver.n.01",
    "television": "television_receiver.n.01",
}


@dataclasses.dataclass(frozen=True)
class CaptionFilterSettings:
    nouns: int = 2  # N: the number of nouns to compare, from the start of each caption. 0 compares all.
    threshold: float = 0.6  # T: the cosine similarity to exceed. 0 keeps every image.
    descriptor: str = "weighted"  # Or "released", as in the authors' code, which encodes only depths.

    def __post_init__(self) -> None:
        require_choice("descriptor", self.descriptor, ("weighted", "released"))
        require(self.nouns >= 0, f"nouns is {self.nouns}; use 1 or more, or 0 for all")


def _is_noun(word: str, previous_word: str, next_word: str) -> bool:
    """Infers the part of speech from corpus frequencies and the adjacent words."""
    if word in STOP_WORDS or not wordnet.get_weighted_synsets(word):
        return False
    get_frequency = wordnet.get_corpus_frequency
    noun_frequency, verb_frequency, adjective_frequency = (get_frequency(word, part) for part in "nva")
    ends_phrase = not next_word or next_word in STOP_WORDS or next_word.endswith("ing")
    if adjective_frequency > noun_frequency or (adjective_frequency and not ends_phrase):
        return False
    # "duck" is more often a verb, but is a noun in "a duck". "stands" is a verb in "a man stands".
    follows_modifier = previous_word in STOP_WORDS or (
        get_frequency(previous_word, "a") > get_frequency(previous_word, "n")
    )
    return noun_frequency >= verb_frequency or (
        not word.endswith("ing") and (follows_modifier or not word.endswith("s"))
    )


@functools.lru_cache(maxsize=2**16)
def extract_nouns(caption: str) -> tuple[str, ...]:
    """Returns the distinct nouns, lemmatized and in order. A compound such as "dining table" is one noun."""
    nouns = []
    for clause in split_clauses(caption):
        padded_clause = ["a", *clause, ""]
        index = 1
        while index <= len(clause):
            previous_word, word, next_word = padded_clause[index - 1 : index + 2]
            can_be_compound = next_word and STOP_WORDS.isdisjoint((word, next_word))
            if can_be_compound and wordnet.get_weighted_synsets(f"{word} {next_word}"):
                nouns.append(f"{word} {wordnet.lemmatize_noun(next_word)}")
                index += 1
            elif _is_noun(word, previous_word, next_word):
                nouns.append(wordnet.lemmatize_noun(word))
            index += 1
    return tuple(dict.fromkeys(nouns))


def _select_caption_synset(noun: str) -> wordnet.Synset:
    """Maps every kind of person to one synset, because "man" and "girl" are distant in WordNet."""
    reader = wordnet.load_wordnet()
    if noun in _SYNSET_OVERRIDES:
        synset = reader.synset(_SYNSET_OVERRIDES[noun])
    else:
        synset = next(iter(wordnet.get_weighted_synsets(noun)))
    return (
        reader.synset(wordnet.PERSON_SYNSET)
        if wordnet.is_hyponym_of(synset, wordnet.PERSON_SYNSET)
        else synset
    )


@functools.lru_cache(maxsize=2**16)
def build_hypernym_vector(noun: str, descriptor: str) -> SparseVector:
    """Weights each hypernym by its depth. A coordinate is a hypernym (`weighted`) or a depth (`released`)."""
    if descriptor == "weighted":
        hypernyms = wordnet.get_hypernym_closure(_select_caption_synset(noun))
        return {hypernym: hypernym.max_depth() for hypernym in hypernyms}
    synsets = wordnet.load_wordnet().synsets(noun.replace(" ", "_"), "n") or wordnet.get_weighted_synsets(
        noun
    )
    synset = next(iter(synsets))
    hypernyms = wordnet.get_hypernym_closure(synset) - {synset}
    depth_counts = collections.Counter(hypernym.max_depth() for hypernym in hypernyms)
    return {depth: depth * count for depth, count in depth_counts.items()}


@functools.lru_cache(maxsize=2**16)
def compute_noun_similarity(first: str, second: str, descriptor: str = "weighted") -> float:
    """Returns the cosine similarity of the two nouns' hypernym vectors."""
    first_vector = build_hypernym_vector(first, descriptor)
    second_vector = build_hypernym_vector(second, descriptor)
    dot_product = sum(value * second_vector.get(key, 0) for key, value in first_vector.items())
    return dot_product / max(math.hypot(*first_vector.values()) * math.hypot(*second_vector.values()), 1e-9)


def are_captions_similar(
    first: str, second: str, settings: CaptionFilterSettings = CaptionFilterSettings()
) -> bool:
    """Returns whether any pair of the captions' first nouns has a similarity above the threshold."""
    noun_lists = (extract_nouns(caption)[: settings.nouns or None] for caption in (first, second))
    return settings.threshold <= 0 or any(
        compute_noun_similarity(first_noun, second_noun, settings.descriptor) > settings.threshold
        for first_noun, second_noun in itertools.product(*noun_lists)
    )
