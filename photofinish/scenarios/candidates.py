"""Turns the files of `--candidate` into variants, each with the backend that reads its format."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from photofinish import registry
from photofinish.errors import InputError, one_line
from photofinish.interfaces import Variant
from photofinish.loading.model_files import existing_file
from photofinish.request import PlannedVariant, Request
from photofinish.scenarios.variants import Candidate, candidate_name, variant_of
from photofinish.storage.cache import digest_files
from photofinish.system import doctor


def open_candidates(request: Request) -> dict[str, Candidate]:
    return {
        candidate_name(given): _candidate(given, request.allow_pickle)
        for given in request.candidates
    }


def planned_candidates(
    candidates: Mapping[str, Candidate], devices: Sequence[str], generates: bool = False
) -> Iterator[PlannedVariant]:
    for device in devices:
        for name in candidates:
            backend, variant = variant_of(name, candidates)
            yield PlannedVariant(
                variant=name,
                precision=variant.precision,
                device=device,
                shapes=variant.shapes,
                unavailable=doctor.why_unable(backend, variant, device, generates),
            )


def _candidate(given: str, allow_pickle: bool) -> Candidate:
    file = existing_file(given)
    for sibling, (backend, _) in registry.variants().items():
        try:
            variant = backend.variant_for(file, allow_pickle) if backend.variant_for else None
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"cannot read the candidate {given} ({one_line(error, 160)}); export it again"
            ) from error
        if variant:
            options = {**variant.options, "file": str(file), "digest": _digest(file, variant)}
            named = replace(variant, name=candidate_name(given), options=options)
            return Candidate(variant=named, sibling=sibling)
    raise InputError(
        f"no backend reads the candidate {given}; give an .onnx file, an OpenVINO .xml file, "
        "TorchScript from torch.jit.save, a .pt2 file from torch.export.save, or a .gguf file"
    )


def _digest(file: Path, variant: Variant) -> str:
    """Hashes a file with those that hold its weights."""
    beside = (file.parent / name for name in variant.options.get("beside", ()))
    return digest_files([file, *filter(Path.is_file, beside)])
