"""Tokenization, stop words and stemming."""

import functools
import re
from collections.abc import Callable

# Function words, quantities, positions, and words with which a caption refers to the image itself.
STOP_WORDS = frozenset(
    """a an the this that these those some any each every all both several many few other another its his her
    their my our your it he she they we you i who which what there here is are was were be been being has have
    had do does can will and or but not no as than so very also of in on at by to from with without for into
    onto over under above below near next beside behind between inside outside up down out off through across
    along around against while during s one two three four five six seven eight nine ten front top side
    middle back close group bunch couple pair lot image picture photo photograph view
    background foreground""".split()
)


def tokenize_text(text: str) -> list[str]:
    """Returns case-folded words without punctuation, which a search service could interpret as syntax."""
    return re.findall(r"[^\s!-/:-@\[-`{-~\u2010-\u2027]+", text.casefold())


def split_clauses(text: str) -> list[list[str]]:
    """Returns the tokens of each clause. A compound noun never spans two clauses."""
    return list(map(tokenize_text, re.split(r"[,.;:()]", text)))


def extract_content_words(text: str) -> list[str]:
    """Returns the distinct tokens that are not stop words, in order."""
    return [word for word in dict.fromkeys(tokenize_text(text)) if word not in STOP_WORDS]


def extract_stems(text: str) -> set[str]:
    """Returns the stems of the content words, like the index terms of a search engine."""
    return set(map(_load_stemmer(), extract_content_words(text)))


@functools.cache
def _load_stemmer() -> Callable[[str], str]:
    from nltk.stem.snowball import EnglishStemmer  # Importing NLTK takes about one second.

    return functools.lru_cache(maxsize=2**16)(EnglishStemmer().stem)
