"""Words the sizes of a row's requests, and how many of its examples were cut."""

from photofinish.report.text import counted
from photofinish.results.schema import Row


def sizes_in_words(row: Row) -> str | None:
    """Describes examples that keep their own sizes, as in "4 to 100 tokens (median 17)"."""
    match row.params.get("lengths"):
        case {"axes": list(axes), "min": list(low), "median": list(middle), "max": list(high)}:
            least, typical, most = ("×".join(map(str, each)) for each in (low, middle, high))
            unit = axes[0] if len(axes) == 1 else "pixels"
            order = ", sorted by length" if row.params["lengths"].get("sorted") else ""
            return f"{least} to {most} {unit} (median {typical}){order}"
    return None


def cut_in_words(row: Row) -> str | None:
    if type(count := row.params.get("cut")) is not int:
        return None
    return counted(count, "text" if row.params.get("task") == "text" else "clip")


def sentence(row: Row) -> str | None:
    sizes, cut = sizes_in_words(row), cut_in_words(row)
    if sizes:
        return f"Examples have {sizes}{f'; {cut} had to be cut' if cut else ''}."
    return cut and f"{cut} had to be cut to the input's shape."


def shape_in_words(row: Row) -> str:
    """Says what was timed, for a comparison of two runs."""
    if sizes := sizes_in_words(row):
        return f"examples of {sizes}"
    shapes = row.params.get("input_shapes")
    first = next(iter(shapes.values()), None) if isinstance(shapes, dict) else None
    return f"one shape, {'×'.join(map(str, first))}" if isinstance(first, list) else "one shape"
