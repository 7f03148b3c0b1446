"""The record of the copy-out scenario: its command and options, and where its steps are."""

from photofinish.options import shared, values
from photofinish.options.option import option
from photofinish.request import MADE_UP
from photofinish.scenarios.copyout import layouts
from photofinish.scenarios.scenario import Planner, Preparation, Prepared, Scenario

LAYOUTS = (
    option(
        "--params",
        "parameters in the buffer (default: 3,9,50,54,150)",
        dest="parameters",
        type=values.wholes(1, 4096),
        metavar="N,N",
    ),
    option(
        "--world-sizes",
        "simulated ranks (default: 8,128,1024)",
        type=values.wholes(1, 65536),
        metavar="N,N",
    ),
    option(
        "--dtypes",
        "the parameters' types (default: bf16,mixed)",
        type=values.among(layouts.DTYPES),
        metavar="A,B",
    ),
    option(
        "--totals-gb",
        "the buffer's size (default: 0.035 to 2.25)",
        type=values.reals(1e-6, 64),
        metavar="X,X",
    ),
)


def _prepare(preparation: Preparation) -> Prepared:
    from photofinish.scenarios.copyout.prepare import prepare

    return prepare(preparation.name, preparation.request, preparation.devices)


def _planner() -> Planner:
    from photofinish.scenarios.copyout.plan import PLANNER

    return PLANNER


def _preload() -> object:
    from photofinish.scenarios.copyout import prepare, workload

    return prepare, workload


SCENARIO = Scenario(
    name="copyout",
    command="copyout",
    about="measure FSDP's copy-out after an all-gather",
    options={
        "the layouts": LAYOUTS,
        "the model": shared.TRUST,
        "timing": (*shared.TIMING, *shared.MACHINE),
    },
    prepare=_prepare,
    planner=_planner,
    preload=_preload,
    check_variants=lambda request, _: layouts.methods_for(request),
    swept=("parameters", "world_sizes", "dtypes", "totals_gb"),
    batch_sizes=(1,),
    default_model=MADE_UP,
)
