"""Mean-field inference of the dense CRF with explicit kernel matrices, in float64."""

import numpy as np
import scipy.spatial
import scipy.special


def compute_dense_crf_reference(image, logits, settings):
    """Returns the marginals [H, W, C] for `image` [H, W, 3] and unary `logits` [H, W, C]."""
    coordinates = np.indices(image.shape[:2]).reshape(2, -1).T
    colours = image.reshape(-1, 3)
    kernels = (
        (settings.smooth_weight, coordinates / settings.smooth_sigma),
        (settings.weight, np.c_[coordinates / settings.sigma_xy, colours / settings.sigma_rgb]),
    )
    pairwise = 0
    for weight, features in kernels:
        kernel = np.exp(-scipy.spatial.distance.cdist(features, features, "sqeuclidean") / 2)
        pairwise += weight * kernel / np.sqrt(np.outer(kernel.sum(1), kernel.sum(1)))
    unary = np.float64(logits).reshape(len(coordinates), -1)
    marginals = scipy.special.softmax(unary, 1)
    for _ in range(settings.iterations):
        marginals = scipy.special.softmax(unary + pairwise @ marginals, 1)
    return marginals.reshape(logits.shape)
