"""Maps labels, as people write them, to the model's own class indices."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from photofinish.errors import InputError

# This also matches a whole number as spreadsheets and NumPy write it: 1.0, 1,00 or 1.000e+00.
WHOLE_NUMBER = r"(\d{1,9})([.,]0*)?([eE]\+?0+)?"
SYNSET = r"n\d{8}"
BINARY = (("false", "neg", "negative", "no"), ("true", "pos", "positive", "yes"))
SENTIMENTS = (("negative", "neg"), ("positive", "pos"))
MAX_CLASSES_IN_HINT = 20

Classes = Sequence[Sequence[str]]


def imagenet_classes() -> list[list[str]]:
    """List ImageNet's classes, each with its synset id, its names and its full description."""
    from timm.data import ImageNetInfo

    info = ImageNetInfo("imagenet-1k")
    descriptions = zip(info.label_names(), info.label_descriptions(detailed=False), strict=True)
    return [[synset, *names.split(", "), names] for synset, names in descriptions]


def named_classes(names: Sequence[str]) -> Classes:
    """Add the usual alternative names to the class names of a Transformers configuration."""
    if len(names) == 1000 and names[0].startswith("tench"):
        return imagenet_classes()
    # Two unnamed classes are assumed to be in the order of IMDb and SST-2.
    if list(names) == ["LABEL_0", "LABEL_1"]:
        return [[name, *usual] for name, usual in zip(names, SENTIMENTS, strict=True)]
    short = {word: pair for pair in SENTIMENTS for word in pair}
    return [[name, *short.get(name.lower(), ())] for name in names]


def class_indices(
    labels: Sequence[str],
    classes: Classes,
    where: str,
    label_map: Mapping[str, str] | None = None,
) -> list[int | None]:
    """Return each label's class index, or None for a label that `label_map` maps to nothing.

    A label is one of a class's names, or its index. The order of the folders plays no part.
    """
    by_name = defaultdict(set)
    for index, names in enumerate(classes):
        for name in names:
            by_name[_plain(name)].add(index)
    mapped = {_plain(label): meaning for label, meaning in (label_map or {}).items()}

    def index_of(label: str) -> int | None:
        if not (meant := _plain(mapped.get(_plain(label), label))) and _plain(label) in mapped:
            return None
        found = by_name.get(meant, set())
        if len(found) == 1:
            return min(found)
        if not found and meant.isdecimal() and int(meant) < len(classes):
            return int(meant)
        if not mapped and (cure := _renumbering(labels, len(classes))):
            raise InputError(
                f"the label {label!r} in {where} is not a class of the model, which counts from "
                f"0 to {len(classes) - 1}; if the labels are in the order of its classes, {cure}"
            )
        some = ", ".join(name for names in classes[:2] for name in names[:3])
        fault = (
            f"names several classes, {sorted(found)}" if found else "is not a class of the model"
        )
        shown = repr(label[:60]) + (f", mapped to {meant!r}," if meant != _plain(label) else "")
        raise InputError(
            f"the label {shown} in {where} {fault}; give its class as an index from 0 to "
            f"{len(classes) - 1}{f' or a name (such as {some})' if some else ''} with "
            f"--label-map {label[:60] + '=INDEX'!r}, or leave its examples out with "
            f"{label[:60] + '='!r}"
        )

    indices = {label: index_of(label) for label in dict.fromkeys(labels)}
    return [indices[label] for label in labels]


def _renumbering(labels: Sequence[str], count: int) -> str | None:
    """Suggest a label map for numbered labels that do not start at 0, such as 1, 2, 3 or -1, 1."""
    distinct = {_plain(label) for label in set(labels)}
    if not all(re.fullmatch(r"-?\d{1,9}(\.0*)?", label) for label in distinct):
        return None
    ordered = sorted(distinct, key=float)
    if float(ordered[0]) >= 1 and float(ordered[-1]) == count:
        ordered = [str(number) for number in range(1, count + 1)]
    # A label of -1 beside 0 marks examples that have no class.
    if len(ordered) != count or (float(ordered[0]) < 0 and "0" in distinct):
        return None
    if count > MAX_CLASSES_IN_HINT:
        return f"give --label-map a file that lists {ordered[0]} to {ordered[-1]}, one on each line"
    return "add --label-map=" + ",".join(f"{label}={index}" for index, label in enumerate(ordered))


def infer_classes(
    labels: Collection[str], count: int, label_map: Mapping[str, str]
) -> tuple[Classes, str | None]:
    """Name a model's `count` unnamed classes, and describe any assumption behind the names."""
    mapped = {_plain(label) for label in label_map}
    spellings = sorted({label for label in labels if _plain(label) not in mapped})
    # Accents sort as they are stored, composed or not, since that is how ImageFolder sorts them.
    names = list(dict.fromkeys(map(_plain, sorted(spellings, key=_folded))))
    if count == 1000 and not all(name.isdecimal() for name in names):
        known = {_plain(name) for each in imagenet_classes() for name in each}
        if known.issuperset(names):
            return imagenet_classes(), "ImageNet's, by their names"
    if any(label_map.values()) or all(name.isdecimal() for name in names):
        words = {label: to for label, to in label_map.items() if not _plain(label).isdecimal()}
        given = {_plain(meaning): [label] for label, meaning in words.items()}
        in_order = [_plain(each) for each in spellings] == list(map(str, range(count)))
        differs = len(names) == count > 10 and not in_order
        assumed = "the numbers themselves, not as ImageFolder sorts them (0, 1, 10, …)"
        return [given.get(str(index), []) for index in range(count)], assumed if differs else None
    for pair in zip(*BINARY, strict=True):
        if count == 2 and set(pair).issuperset(names):
            return [[name] for name in pair], f"in the order {pair[0]}, {pair[1]}"
    # If capital letters would change the order, we cannot know which order training used.
    one_order = len(spellings) > len(names) or [_plain(each) for each in spellings] == names
    if len(names) == count and one_order:
        first = {_plain(label): label for label in reversed(spellings)}
        order = ", ".join(first[name] for name in names[:4])
        if count > 4:
            order += ", …"
        return [[first[name]] for name in names], f"in alphabetical order ({order})"
    return [[]] * count, None


def may_be_class(name: str, classes: Classes, label_map: Mapping[str, str]) -> bool:
    """Return whether a label could name one of the classes, or one that would be inferred."""
    known = [*(classes or [*imagenet_classes(), *BINARY]), list(label_map)]
    plain = _plain(name)
    is_index = plain.isdecimal() and int(plain) < (len(classes) or 1000)
    return is_index or any(plain == _plain(each) for names in known for each in names)


def class_names(classes: Classes) -> list[str]:
    """Return one readable name for each class."""
    readable = ([name for name in names if not re.fullmatch(SYNSET, name)] for names in classes)
    return [names[0] if names else str(index) for index, names in enumerate(readable)]


def count_classes(labels: Collection[str], label_map: Mapping[str, str]) -> int:
    mapped = {_plain(label): _plain(meaning) for label, meaning in label_map.items()}
    return len({mapped.get(_plain(label), _plain(label)) for label in labels} - {""})


def _plain(name: str) -> str:
    """Return the form in which labels are compared.

    The text is normalized, because macOS stores accents apart from their letters.
    """
    return _folded(unicodedata.normalize("NFC", name))


def _folded(name: str) -> str:
    if number := re.fullmatch(WHOLE_NUMBER, name.strip()):
        return str(int(number[1]))
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", name.strip().casefold())
