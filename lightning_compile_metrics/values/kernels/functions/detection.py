"""Mean average precision by faster-coco-eval, where that is installed, instead of pycocotools."""

from typing import Any

import torch

from ..batch import require
from .operations import Original


def mean_average_precision(original: Original, backend: Any, *args: Any) -> object:
    """Only for the settings and the input on which the two libraries agree."""
    *_, boxes, _masks, scores, _iou_type, _average, _ious, recalls, most_detections, _per_class, is_extended = args
    # pycocotools reports -1 for any other limit, and the extended summaries hold different types.
    require(most_detections[-1] == 100 and not is_extended)
    require(recalls == sorted(recalls) and torch.cat([part.flatten() for part in boxes + scores]).isfinite().all())
    return original(type(backend)("faster_coco_eval"), *args)
