"""Describes the hardware, data and options of a section, as plain text for any report."""

from photofinish.report import lengths
from photofinish.report.sections import Section
from photofinish.report.text import figure, listed
from photofinish.report.views import ranked_view, table_view
from photofinish.results.schema import Machine

MAX_NAMED = 10


def title(section: Section) -> str:
    hardware = " and ".join(section.hardware(device) for device in section.devices)
    if section.rows[0].is_estimate and section.devices == ["cpu"]:
        hardware = "a CPU"
    return f"{section.name} on {hardware}{', random weights' if section.random_weights else ''}"


def facts(section: Section) -> dict[str, object]:
    if section.from_older_log:
        return {
            "Source": "an older log of mean times, which photofinish did not measure or check. "
            "Its memory is the GPU's, even for rows on the CPU"
        }
    if unranked := table_view(section):
        return dict(unranked.facts(section))
    params, view = section.rows[0].params, ranked_view(section)
    examples = next((row.quality.examples for row in section.rows if row.quality), None)
    shapes, distributed = params.get("input_shapes"), any(row.scaling for row in section.rows)
    unit = f"{view.scored}s" if view.scored and examples != 1 else view.scored
    found = {
        "Weights": "random" if section.random_weights else params.get("checkpoint"),
        "Baseline": params.get("baseline"),
        "Scored on": examples
        and unit
        and f"{params.get('dataset', 'unnamed data')}, {examples} {unit}",
        "Quality scored at": scored_elsewhere(section),
        **view.facts(section),
        "Unreadable and left out": section.unreadable and _unreadable(*section.unreadable),
        "Classes taken to be": params.get("classes"),
        "Preprocessing": params.get("preprocessing"),
        "Calibration": params.get("calibration"),
        "Denoising steps in a call": params.get("steps"),
        "Task": params.get("pipeline"),
        "Inputs": lengths.sizes_in_words(section.rows[0])
        or (
            isinstance(shapes, dict)
            and ", ".join(f"{name} {_shape(shape)}" for name, shape in shapes.items())
        ),
        "Cut short": lengths.cut_in_words(section.rows[0]),
        "Price per hour": ", ".join(
            f"{section.prices[key]:g} on {device}"
            for device in section.devices
            for key in section.price_keys(device)[:1]
        ),
        "Measured ceilings": _ceilings(section),
        "Threads in a process" if distributed else "Threads": params.get("threads"),
        "Nodes": ", ".join(dict.fromkeys(row.node for row in section.rows if row.node)),
        "Copies to and from the GPU": params.get("include_transfers") and "timed",
    }
    return {name: value for name, value in found.items() if value}


def scored_elsewhere(section: Section) -> str | None:
    """Names the batch sizes from which rows took their quality, if any did."""
    if sizes := sorted({r.scored_at_batch_size for r in section.rows if r.scored_at_batch_size}):
        return f"batch {listed(sizes)}, where other sizes gave the same outputs"
    return None


def environment(machine: Machine) -> str:
    cpu = f"{machine.cpu}, {machine.cores} usable cores" if machine.cores else machine.cpu
    cpu += f" ({', '.join(machine.cpu_features)})" if machine.cpu_features else ""
    versions = ", ".join(f"{name} {version}" for name, version in machine.versions.items())
    return "; ".join(filter(None, [machine.gpu, cpu, machine.system, versions])) + "."


def _ceilings(section: Section) -> str:
    found: dict[str, None] = {}
    for row in section.rows:
        where = f" on {row.device}" if len(section.devices) > 1 else ""
        if ceilings := row.ceilings if row.latency_ms else None:
            found[f"{figure(ceilings.bandwidth_gb_s)} GB/s{where}"] = None
            if ceilings.tflops:
                kind = str(row.ran.get("activations")).upper()
                found[f"{figure(ceilings.tflops)} TFLOP/s in {kind}{where}"] = None
        elif row.work and row.is_baseline:
            found[f"{figure(row.work.bandwidth_gb_s)} GB/s{where}"] = None
    return ", ".join(found)


def _unreadable(count: int, named: list[str]) -> str:
    shown = named[:MAX_NAMED]
    more = [f"{count - len(shown)} more"] if count > len(shown) or not shown else []
    return f"{count} ({listed([*shown, *more])})"


def _shape(shape: object) -> str:
    return str(shape).strip("[]").replace(", ", "×") or "one value"
