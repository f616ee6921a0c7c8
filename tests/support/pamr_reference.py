"""Pixel-adaptive mask refinement (Araslanov and Roth 2020) as an explicit transition matrix."""

import numpy as np
import scipy.special

_OFFSETS = [
    (dilation * y, dilation * x)
    for dilation in (1, 2, 4, 8, 12)
    for y in (-1, 0, 1)
    for x in (-1, 0, 1)
    if y or x
]


def compute_pamr_reference(image, masks):
    """Returns `masks` [H, W, C] after 10 iterations with the affinities of `image` [H, W, 3]."""
    height, width, _ = image.shape
    transitions = np.zeros((height, width, height, width))
    for y, x in np.ndindex(height, width):
        rows, columns = np.clip(np.add(_OFFSETS, (y, x)), 0, (height - 1, width - 1)).T
        colours = image[rows, columns]
        std = np.vstack([colours, [image[y, x]] * 5]).std(0, ddof=1)
        weights = scipy.special.softmax(-(np.abs(colours - image[y, x]) / (1e-8 + 0.1 * std)).mean(1))
        np.add.at(transitions[y, x], (rows, columns), weights)
    matrix = np.linalg.matrix_power(transitions.reshape(height * width, -1), 10)
    return (matrix @ masks.reshape(height * width, -1)).reshape(masks.shape)
