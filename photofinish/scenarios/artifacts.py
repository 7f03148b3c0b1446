"""What every scenario that builds artifacts needs: a hash of the builder's code, and a `Built`."""

import inspect
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

import photofinish
from photofinish.measure.jobs import Built
from photofinish.storage import cache

BUILT_IN_FOLDERS = {Path(top, "backends") for top in photofinish.__path__}


def code_digest(build: Callable[..., object]) -> str:
    return cache.digest_files(source_files(build))


def source_files(build: Callable[..., object]) -> Iterable[Path]:
    """Lists the files beside a backend, and for a built-in one also the helpers below it.

    A plug-in may lie in `site-packages` or a whole project, which are too large to search.
    """
    source = Path(inspect.getfile(build))
    built_in = next((each for each in source.parents if each in BUILT_IN_FOLDERS), None)
    return built_in.rglob("*.py") if built_in else source.parent.glob("*.py")


def built_from(
    artifact: Path,
    entries: Collection[cache.Entry],
    warnings: Iterable[str],
    fault: str | None = None,
) -> Built:
    """Describes an artifact by the cache entries that its build used."""
    return Built(
        artifact=artifact,
        build_s=sum(entry.build_s for entry in entries),
        cached=bool(entries) and all(entry.reused for entry in entries),
        size_bytes=_size_bytes(artifact),
        warnings=tuple(warnings),
        fault=fault,
    )


def _size_bytes(artifact: Path) -> int | None:
    """Adds up an artifact's files, which may be links to those of another cache entry."""
    files = (each for each in [artifact, *artifact.rglob("*")] if each.is_file())
    return sum(each.stat().st_size for each in files if each.name != cache.MANIFEST) or None
