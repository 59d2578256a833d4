"""Random calls of the torchmetrics families that have fast functions. Each returns a function and its arguments."""

import math
from functools import partial

import torch
import torchmetrics as tm
from torchmetrics.functional import classification, image, regression, segmentation, text

FLOATS = [torch.float32] * 5 + [torch.float64, torch.bfloat16, torch.float16]


def scores(draw, *shape, dtypes=FLOATS):
    values, style = torch.rand(shape), draw.choice(["logits", "logits", "probabilities", "ties", "ties", "flawed"])
    values = {"logits": values * 8 - 4, "ties": (values * 4).round() / 4}.get(style, values)
    if style == "flawed":
        values.view(-1)[::97] = draw.choice([math.nan, math.inf, -math.inf, -0.0])
    values = values.to(draw.choice(dtypes))
    return values.movedim(1, -1).contiguous().movedim(-1, 1) if len(shape) > 1 and draw.random() < 0.2 else values


def labels(draw, classes, *shape, ignore_index=None):
    values = torch.randint(draw.choice([classes] * 4 + [max(1, classes - 1)]), shape)
    if ignore_index is not None:
        values.view(-1)[1::4] = ignore_index
    if draw.random() < 0.05:
        values.view(-1)[:1] = draw.choice([-2, classes])
    return values


def counts(draw):
    task = draw.choice(["binary", "multiclass", "multilabel"])
    name = draw.choice(["stat_scores", "stat_scores", "f1_score", "confusion_matrix", "jaccard_index", "exact_match"])
    name = "accuracy" if (task, name) == ("binary", "exact_match") else name
    classes, ignore_index = draw.choice([2, 5, 140]), draw.choice([None, None, -1, 0, 255])
    size, *extra = draw.choice([(0,), (1,), (40,), (21_000 // classes,), (3, 70), (2, 90, 240 // classes)])
    options = {"ignore_index": ignore_index, "validate_args": draw.random() < 0.9}
    if task != "binary":
        options["num_classes" if task == "multiclass" else "num_labels"] = classes
        if name in ("stat_scores", "f1_score"):
            options["average"] = draw.choice(["macro", "micro", "weighted", None])
    if name in ("stat_scores", "f1_score", "exact_match"):
        options["multidim_average"] = draw.choice(["global", "global", "samplewise"])
    if task == "multiclass":
        if name in ("stat_scores", "f1_score"):
            options["top_k"] = draw.choice([1, 1, 2])
        target = labels(draw, classes, size, *extra, ignore_index=ignore_index)
        preds = scores(draw, size, classes, *extra) if draw.random() < 0.7 else labels(draw, classes, size, *extra)
        target = target.to(draw.choice([torch.int64, torch.int64, torch.int32]))
    else:
        options["threshold"] = draw.choice([0.5, 0.25])
        target = labels(draw, 2, size, classes, *extra, ignore_index=ignore_index)
        target = target.to(draw.choice([torch.int64, torch.float32, torch.bool, torch.uint8, torch.bfloat16]))
        preds = scores(draw, *target.shape) if draw.random() < 0.8 else labels(draw, 2, *target.shape)
    return partial(getattr(classification, f"{task}_{name}"), **options), preds, target


def curves(draw):
    task = draw.choice(["binary", "multiclass", "multilabel"])
    name = draw.choice(["auroc", "auroc", "average_precision", "average_precision", "roc", "precision_recall_curve"])
    classes, ignore_index, size = (
        draw.choice([2, 3, 19]),
        draw.choice([None, None, None, -1]),
        draw.choice([0, 1, 9, 600]),
    )
    options = {"ignore_index": ignore_index, "thresholds": draw.choice([None, None, None, 40, [0.2, 0.5], [0.9, 0.1]])}
    if task != "binary":
        options["num_classes" if task == "multiclass" else "num_labels"] = classes
        if name in ("auroc", "average_precision"):
            options["average"] = draw.choice(["macro", "weighted", None, "micro"])
    elif name == "auroc":
        options["max_fpr"] = draw.choice([None, None, 0.3])
    shape = (size,) if task == "multiclass" else (size, classes)
    target = labels(draw, classes if task == "multiclass" else 2, *shape, ignore_index=ignore_index)
    return partial(getattr(classification, f"{task}_{name}"), **options), scores(draw, size, classes), target


def masks(draw):
    classes, input_format = draw.choice([1, 2, 6]), draw.choice(["index", "index", "one-hot", "mixed"])
    size, *pixels = draw.choice(
        [(0, 9, 9), (2, 5, 5), (2, 50, 50), (1, 70, 60), (1, 120, 90), (3, 1500), (2, 13, 13, 13)]
    )
    options = {"num_classes": classes, "include_background": draw.random() < 0.5, "input_format": input_format}
    function = draw.choice(
        [
            partial(segmentation.dice_score, average=draw.choice(["macro", "weighted", None])),
            partial(segmentation.mean_iou, per_class=draw.random() < 0.5),
            partial(
                segmentation.generalized_dice_score,
                per_class=draw.random() < 0.5,
                weight_type=draw.choice(["square", "simple", "linear"]),
            ),
        ]
    )

    def side(is_index):
        if is_index:
            return labels(draw, classes, size, *pixels).to(draw.choice([torch.int64] * 9 + [torch.uint8]))
        if draw.random() < 0.6:
            return scores(draw, size, classes, *pixels)
        return torch.randint(2, (size, classes, *pixels)).to(draw.choice([torch.int64, torch.bool, torch.uint8]))

    are_indices = {"index": (True, True), "one-hot": (False, False)}.get(input_format, draw.sample([True, False], 2))
    return partial(function, **options), *map(side, are_indices)


def distances(draw):
    shape = draw.choice([(1, 3, 3), (1, 4, 4), (2, 4, 4), (1, 3, 4), (1, 4, 3)])
    preds, target = (labels(draw, 3, *shape).repeat_interleave(4, 1).repeat_interleave(4, 2) for _ in range(2))
    options = {
        "distance_metric": draw.choice(["euclidean", "chessboard", "taxicab"]),
        "spacing": draw.choice([None, None, [1, 2], [0.5, 1.5], [1, 1, 1]]),
        "directed": draw.random() < 0.5,
    }
    return partial(segmentation.hausdorff_distance, num_classes=3, input_format="index", **options), preds, target


def images(draw):
    shape = draw.choice(
        [(0, 1, 20, 20), (1, 1, 20, 20), (3, 2, 48, 45), (3, 1, 80, 90), (2, 1, 14, 14, 14)] * 3 + [(2, 1, 270, 260)]
    )
    target = torch.rand(shape)
    preds = (target + 0.2 * torch.randn(shape)).to(draw.choice(FLOATS[:7])).requires_grad_(draw.random() < 0.4)
    if draw.random() < 0.1:
        target.view(-1)[:1] = math.nan
    options = {
        "gaussian_kernel": draw.random() < 0.7,
        "sigma": draw.choice([1.5, 1.5, 0.8, (1.0, 2.0)]),
        "kernel_size": draw.choice([11, 7, (3, 5), 4]),
        "data_range": draw.choice([None, 1.0, (0.1, 0.9)]),
        "reduction": draw.choice(["elementwise_mean", "none"]),
    }
    extra = draw.choice([{}, {}, {"return_full_image": True}, {"return_contrast_sensitivity": True}])
    function = draw.choice(
        [
            *[partial(image.structural_similarity_index_measure, **options, **extra)] * 4,
            partial(image.multiscale_structural_similarity_index_measure, betas=(0.4, 0.6), **options),
            image.universal_image_quality_index,
            image.visual_information_fidelity,
            image.spatial_correlation_coefficient,
        ]
    )
    return torch.autocast("cpu", enabled=draw.random() < 0.1)(function), preds, target


def texts(draw):
    words = [
        "a",
        "the",
        "The",
        "cats",
        "running",
        "runs",
        "1,5",
        "3-4",
        "so.",
        "(é)",
        ".",
        ",",
        "&amp;",
        "日本",
        "\t",
        "",
    ]

    def sentence():
        return " ".join(draw.choices(words, k=draw.choice([0, 1, 3, 8, 8, 25])))

    preds = [sentence() for _ in range(draw.choice([0, 1, 3, 3]))]
    target = [draw.choice([line, line[2:] + " a", sentence()]) for line in preds]
    references = [[line, *(sentence() for _ in range(draw.choice([0, 0, 2])))] for line in target]
    if preds and draw.random() < 0.1:
        preds, target, references = preds[0], target[0], references[:1]
    if draw.random() < 0.05:
        target, references = target[1:], references[1:]
    bleu = {"n_gram": draw.choice([1, 2, 4]), "smooth": draw.random() < 0.5}
    chrf = {name: draw.random() < 0.5 for name in ("lowercase", "whitespace", "return_sentence_level_score")}
    chrf |= {
        "n_char_order": draw.choice([1, 6]),
        "n_word_order": draw.choice([0, 2]),
        "beta": draw.choice([0.0, 1, 2.0]),
    }
    rouge = {"use_stemmer": draw.random() < 0.5, "accumulate": draw.choice(["best", "avg"])}
    rates = [text.word_error_rate, text.char_error_rate, text.match_error_rate, text.word_information_lost]
    return draw.choice(
        [
            (draw.choice(rates), preds, target),
            (text.char_error_rate, *torch.randint(3, (2, 2, 5))),
            (partial(text.edit_distance, substitution_cost=draw.choice([0, 1, 2, 3]), reduction=None), preds, target),
            (partial(text.bleu_score, **bleu), preds, references),
            (partial(text.sacre_bleu_score, tokenize=draw.choice(["13a", "zh", "char"]), **bleu), preds, references),
            (partial(text.chrf_score, **chrf), preds, references),
            (partial(twice, partial(tm.text.CHRFScore, **chrf)), preds, references),
            (partial(text.rouge_score, rouge_keys=("rouge1", "rouge3", "rougeL"), **rouge), preds, references),
        ]
    )


def correlations(draw):
    shape = draw.choice([(0,), (1,), (20,), (40,), (90,), (70, 2)])
    preds, target = scores(draw, *shape), draw.choice([scores(draw, *shape), labels(draw, 3, *shape).float()])
    options = {"variant": draw.choice("abc"), "t_test": draw.random() < 0.5}
    return partial(regression.kendall_rank_corrcoef, **options), preds, draw.choice([target] * 5 + [preds, -preds])


def queries(draw):
    names = ["MAP", "MRR", "HitRate", "Recall", "Precision", "NormalizedDCG", "NormalizedDCG", "RPrecision"]
    name, size = draw.choice(names), draw.choice([1, 12, 200, 200])
    options = {
        "empty_target_action": draw.choice(["neg", "pos", "skip", "error"]),
        "aggregation": draw.choice(["mean", "median", "min", lambda values, dim: values]),
        "ignore_index": draw.choice([None, None, -1]),
    }
    if name != "RPrecision":
        options["top_k"] = draw.choice([None, 1, 3, 50])
    if name == "Precision":
        options["adaptive_k"] = draw.random() < 0.5
    target = labels(draw, 4 if name == "NormalizedDCG" else 2, size, ignore_index=options["ignore_index"])
    target = draw.choice([target, target, target > 0, target.float(), target / 2])
    indexes = torch.randint(draw.choice([1, 4, 40]), (size,)) * draw.choice([1, -3, 1000])
    make = partial(getattr(tm.retrieval, f"Retrieval{name}"), **options)
    return partial(twice, make), scores(draw, size), target, indexes


def wrappers(draw):
    shape, dim = draw.choice([((0, 3), -1), ((9, 3), -1), ((9, 3), 1), ((3, 9), 0), ((40, 3, 4), 1), ((9,), 0)])
    options = {"remove_nans": draw.random() < 0.7, "squeeze_outputs": draw.random() < 0.7, "output_dim": dim}
    by_output = partial(tm.MultioutputWrapper, tm.MeanAbsoluteError(), draw.choice([2, 3, 3, 4]), **options)
    strategy = draw.choice(["poisson", "poisson", "multinomial"])

    def resampled(*batch):
        torch.manual_seed(0)
        metric = tm.BootStrapper(tm.MeanAbsoluteError(), 3, raw=True, sampling_strategy=strategy)
        metric.update(*batch)
        return metric.compute()["raw"], torch.rand(1)

    preds = scores(draw, *shape, dtypes=[torch.float32]).requires_grad_(draw.random() < 0.3)
    return draw.choice([lambda *batch: by_output()(*batch), resampled]), preds, torch.rand(shape)


def twice(make, *batch):
    """A metric's value for a batch, and for that batch and the same once more."""
    metric = make()
    value = metric(*batch)
    metric.update(*batch[:2], *[indexes + 1 for indexes in batch[2:]])
    return value, metric.compute()


FAMILIES = {
    counts: 400,
    curves: 300,
    masks: 200,
    distances: 30,
    images: 80,
    texts: 200,
    correlations: 60,
    queries: 200,
    wrappers: 60,
}
"""With the number of cases for each seed."""
