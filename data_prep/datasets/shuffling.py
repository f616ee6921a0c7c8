"""Seeded permutations that are equal to those of `grain.MapDataset.shuffle`.

Importing Grain also imports JAX and Orbax, which takes longer than a whole training stage on an accelerator.
"""

import numpy as np

_ROUND_COUNT = 4
_MIN_WORD_BITS = 8
_UINT32_MASK = 2**32 - 1


def compute_permutation(length: int, seed: int) -> np.ndarray:
    """Returns a pseudorandom permutation of `range(length)`, as uint32 [length].

    A Simon block cipher permutes the integers below a power of 4. Each index is encrypted repeatedly until
    the result is below `length` (cycle walking).
    """
    word_bits = max(-(-(length - 1).bit_length() // 2), _MIN_WORD_BITS)
    blocks = np.arange(4**word_bits, dtype=np.uint32)
    encrypted = _encrypt_blocks(blocks, word_bits, _generate_round_keys(seed))
    # Values below `length` are fixed points of `successors`, and each iteration doubles the distance walked.
    successors = np.where(blocks < length, blocks, encrypted)
    permutation = encrypted[:length]
    while permutation.max() >= length:
        permutation = successors.take(permutation)
        successors = successors.take(successors)
    return permutation


def _encrypt_blocks(blocks: np.ndarray, word_bits: int, round_keys: list[int]) -> np.ndarray:
    """Applies one Simon round (Beaulieu et al. 2013) per key to blocks of two `word_bits`-bit words."""
    word_mask = 2**word_bits - 1

    def rotate_left(words: np.ndarray, shift: int) -> np.ndarray:
        return (words << shift | words >> (word_bits - shift)) & word_mask

    left, right = blocks >> word_bits, blocks & word_mask
    for key in round_keys:
        mixed = rotate_left(right, 1) & rotate_left(right, 8) ^ rotate_left(right, 2)
        left, right = right, left ^ mixed ^ (key & word_mask)
    return left << word_bits | right


def _generate_round_keys(seed: int) -> list[int]:
    """Returns the four words that C++'s `std::seed_seq{seed}.generate` produces ([rand.util.seedseq])."""
    keys = [0x8B8B8B8B] * _ROUND_COUNT

    def scramble_word(word: int, multiplier: int) -> int:
        word &= _UINT32_MASK
        return multiplier * (word ^ word >> 27) & _UINT32_MASK

    # For four words, the negative indices are (index + 1) % 4, (index + 2) % 4 and (index - 1) % 4.
    for index, offset in enumerate((1, 1 + seed, 2, 3)):
        word = scramble_word(keys[index] ^ keys[index - 3] ^ keys[index - 1], 1664525)
        keys[index - 3] += word
        keys[index - 2] += word + offset
        keys[index] = word + offset
    for index in range(_ROUND_COUNT):
        word = scramble_word(keys[index] + keys[index - 3] + keys[index - 1], 1566083941)
        keys[index - 3] ^= word
        keys[index - 2] ^= word - index
        keys[index] = word - index
    return [key & _UINT32_MASK for key in keys]
