"""The usual names of a dataset's splits, and which split is scored or calibrated on."""

from collections.abc import Collection

SCORED_SPLITS = ("val", "valid", "validation", "dev", "eval", "test", "testing")
TRAIN_SPLITS = ("train", "training")
SPLITS = (*SCORED_SPLITS, *TRAIN_SPLITS)


def preferred_splits(names: Collection[str | None], train: bool) -> list[str]:
    """List the splits among `names`, with the best one for calibration or for scoring first."""
    order = (*TRAIN_SPLITS, *SCORED_SPLITS) if train else SPLITS
    return [name for name in order if name in names]
