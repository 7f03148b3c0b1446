"""Formats a metric's value, change and interval in the same way for every report."""

from photofinish.report.text import bounds
from photofinish.results.schema import KL, Interval, Quality, Score


def value_text(score: Score) -> str:
    """Formats the value. A relative score, such as perplexity, is large and needs few decimals."""
    return f"{score.value:.{2 if score.relative and score.value >= 1 else 4}f}"


def change_text(score: Score, change: float) -> str:
    return f"{change:+.1%}" if score.relative else f"{change:+.4f}"


def interval_text(score: Score, change: Interval) -> str:
    if score.relative:
        return "{}% to {}%".format(*bounds(change.low * 100, change.high * 100, 1, "+"))
    return "{} to {}".format(*bounds(change.low, change.high, 4, "+"))


def range_text(score: Score) -> str:
    """Formats the interval of a distance from the baseline, unless all of it rounds to zero."""
    if not (change := score.change) or not round(change.high, 4):
        return ""
    return f"{change.low:.4f} to {change.high:.4f}"


def kl_text(quality: Quality | None) -> str | None:
    """Words a language model's KL divergence from its baseline."""
    if not (score := quality and quality.scores.get(KL)) or not (interval := range_text(score)):
        return None
    return f"KL divergence is {value_text(score)} nats ({interval})"


def heading(score: Score) -> str:
    """Capitalizes the title, unless its first word has a spelling of its own, as mAP does."""
    first_word = score.title.partition(" ")[0]
    return score.title[0].upper() + score.title[1:] if first_word.islower() else score.title


def estimate_text(loss: float) -> str:
    """Formats an estimated loss of F1, which is too rough for a fourth decimal."""
    return f"{loss:.3f}"


def estimated_loss_text(quality: Quality | None) -> str | None:
    """Words the loss that was estimated without labels, as a clause whose subject is the row."""
    if quality is None or (loss := quality.estimated_loss) is None:
        return None
    value, high = map(estimate_text, (loss.value, loss.high))
    text = f"loses an estimated {value} of F1"
    return text if high == value else f"{text} (up to {high})"
