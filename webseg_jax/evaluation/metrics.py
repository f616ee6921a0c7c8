"""Segmentation metrics. Counts are int64 on the host, because float32 is exact only up to 2^24 pixels."""

import numpy as np

_CHUNK_PIXELS = 2**22  # `np.bincount` copies its input to int64.


def compute_confusion_matrix(
    ground_truth: np.ndarray, prediction: np.ndarray, num_classes: int
) -> np.ndarray:
    """Returns int64 [C, C]: pixel counts by true class (row) and predicted class. Void pixels are omitted."""
    ground_truth = ground_truth.ravel()
    prediction = prediction.ravel()
    counts = np.zeros(256 * 256, np.int64)
    for start in range(0, ground_truth.size, _CHUNK_PIXELS):
        chunk = slice(start, start + _CHUNK_PIXELS)
        counts += np.bincount(
            ground_truth[chunk].astype(np.uint16) * 256 + prediction[chunk], minlength=counts.size
        )
    return counts.reshape(256, 256)[:num_classes, :num_classes]


def compute_iou(confusion_matrix: np.ndarray) -> np.ndarray:
    """Returns [C]: TP / (TP + FP + FN), or NaN for a class that is neither present nor predicted."""
    intersection = np.diag(confusion_matrix)
    union = confusion_matrix.sum(0) + confusion_matrix.sum(1) - intersection
    return np.divide(intersection, union, out=np.full(len(union), np.nan), where=union > 0)
