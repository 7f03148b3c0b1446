"""The records that backends, models and metrics give to the core, and those that they get."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Protocol

from photofinish.errors import Unavailable

if TYPE_CHECKING:
    import numpy as np
    import torch

Step = Callable[[], "torch.Tensor"]
Inputs = Mapping[str, "torch.Tensor"]
Function = Callable[[Inputs], Sequence["torch.Tensor"]]
Precision = Literal["fp32", "fp16", "bf16", "int8", "fp8", "int4"]
CALIBRATION_METHODS = ("min-max", "percentile", "entropy")
Task = Literal["image", "text", "tensor"]
Shapes = Literal["fixed", "buckets", "free"]
# This function gets a row of logits for each sequence, and returns the tokens to continue from.
Choose = Callable[["np.ndarray"], Sequence[int]]
ONLY_GENERATES = "it runs only language models, in `photofinish generate`"


@dataclass(frozen=True, kw_only=True)
class Examples:
    """The items for a model's `preprocess`, with their class indices where those are known."""

    name: str
    items: Sequence[Any]
    labels: Sequence[int] | None = None


@dataclass(frozen=True, kw_only=True)
class Head:
    """What a checkpoint was trained to give, from which photofinish finds its task.

    `architecture` is a class name in the style of Transformers, such as `BertForQuestionAnswering`.
    `processor` reads images or audio. A text is cut at `max_length` tokens, and a CTC model gives a
    frame for every `samples_per_frame`.
    """

    architecture: str
    labels: Sequence[str] = ()
    problem_type: str | None = None
    tokenizer: Any = None
    processor: Any = None
    max_length: int | None = None
    samples_per_frame: int = 1


@dataclass(frozen=True, kw_only=True)
class Model:
    """A module with its preprocessing.

    `preprocess` turns a list of items (RGB images or strings, by `task`) into named tensors of one
    fixed shape per item. A model that brings `examples`, and `calibration` examples apart from
    them, takes no other data. `batch_size` is set for a model that runs at only that size.

    If the model `classifies`, its first output, or the one named `logits`, holds a score per
    class, and `classes` lists the names of each class. If `classifies` is None, the model is taken
    for a classifier when the labels fit its output.

    A model that `decodes` has a loop that gives token ids. It cannot be traced, so it runs only on
    the backends that call its Python code.
    """

    module: torch.nn.Module
    task: Task
    preprocess: Callable[[Sequence[Any]], Inputs]
    classes: Sequence[Sequence[str]] = ()
    checkpoint: str | None = None
    random_weights: bool = False
    examples: Examples | None = None
    calibration: Examples | None = None
    classifies: bool | None = True
    batch_size: int | None = None
    head: Head | None = None
    decodes: bool = False


@dataclass(frozen=True, kw_only=True)
class LanguageModel:
    """A causal or encoder-decoder model of Transformers, by its Hub id or folder.

    `config` holds the `model_type` and its settings, so that random weights need no download.
    """

    checkpoint: str
    config: Mapping[str, Any] | None = None


@dataclass(frozen=True, kw_only=True)
class ModelRequest:
    """A model as the user asked for it, a field per option. Shapes have no batch dimension.

    photofinish loads `weights` once the model is built, so the plug-in need not fetch any. A
    plug-in that loads the file itself returns its name as the model's `checkpoint`. An
    `image_size` also gives a square `input_shape`, which only a detector should ignore. A module
    that takes `steps` in one call says so by having that number as its `denoising_steps`.
    """

    name: str
    random_weights: bool = False
    input_shape: tuple[int, ...] | None = None
    weights: str | None = None
    allow_pickle: bool = False
    trust_remote_code: bool = False
    data: str | None = None
    inputs: tuple[str, ...] = ()
    tokenizer: str | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    crop_share: float | None = None
    encoding: str | None = None
    text_column: str | None = None
    label_column: str | None = None
    image_size: tuple[int, ...] | None = None
    steps: int | None = None


@dataclass(frozen=True, kw_only=True)
class Metric:
    """A score of a model's outputs against the labels. `--metric` takes its `name`.

    `function(outputs, labels)` gets a list of NumPy arrays, one per model output, and an array of
    labels, which for a classifier are class indices. Each array has a row per example, and whatever
    varies in size is a list instead. The function is called again on resamples, to put an interval
    on the change from the baseline. If the sample holds more of a rare class than the data does,
    examples are repeated until the classes have the data's proportions.

    Reports show the `title`. A sound row is at most `limit` worse than the baseline, unless
    `--max-metric-drop` gives another limit. The function runs in photofinish's main process,
    so its module should not import torch.

    Two fields are optional refinements. `from_classes(labels, predictions, weights)` computes the
    same score from the predicted classes, which is faster and replaces `function` for a
    classifier. `min_margin(labels)` returns how much a change could hide in examples that the
    sample lacks; the default is 3 divided by the number of examples.
    """

    name: str
    title: str
    function: Callable[[list[np.ndarray], np.ndarray], float]
    higher_is_better: bool = True
    limit: float = 0.01
    from_classes: Callable[[np.ndarray, np.ndarray, np.ndarray], float] | None = None
    min_margin: Callable[[np.ndarray], float] | None = None


@dataclass(frozen=True, kw_only=True)
class Variant:
    """A backend at one precision, under a short name.

    The variant runs on the device types in `devices`. A run without `--backends` includes it on
    the types in `default_on`, provided that `suits` accepts the module. For text generation,
    `generates_on` replaces `default_on`. The variant gets calibration examples if `calibrates`
    accepts the module. One that `only_generates` is left out of the wildcards of other runs.

    `shapes` matters where examples differ in size. A `free` variant gets each batch padded to its
    longest example, one with `buckets` gets a few sizes, and a `fixed` one always gets the largest.
    """

    name: str
    precision: Precision
    devices: tuple[str, ...] = ("cpu", "cuda")
    default_on: tuple[str, ...] = ()
    generates_on: tuple[str, ...] = ()
    suits: Callable[[torch.nn.Module], bool] | None = None
    calibrates: Callable[[torch.nn.Module], bool] | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    shapes: Shapes = "fixed"
    only_generates: bool = False


@dataclass(frozen=True, kw_only=True)
class Target:
    """The row that is being built or loaded. `example` is one batch of real inputs, on `device`.

    If examples differ in size, `free_axes` names the last axes of every input, unless the variant
    takes one shape. A variant with `buckets` also gets a batch of each size that it will meet. With
    `varying_outputs`, the sizes of the outputs depend on the inputs' values.
    """

    variant: Variant
    device: torch.device
    batch_size: int
    threads: int
    example: Inputs
    free_axes: tuple[str, ...] = ()
    buckets: Sequence[Inputs] = ()
    varying_outputs: bool = False


class Build(Protocol):
    """The model, data and cache that a backend builds from.

    `calibration_id` belongs in the cache key of whatever is calibrated. It identifies the examples
    and the `calibration_methods`, which are the ways of clipping ranges that the run allows.
    On real data, `max_calibration_error` is the output error on those examples that the user's
    limits are expected to allow. `onnx` says that the model is an ONNX file. A model with a
    `fixed_batch_size` gets batches of that size, whatever is asked for.
    """

    calibration_id: str | None
    calibration_methods: tuple[str, ...]
    max_calibration_error: float | None
    onnx: bool
    fixed_batch_size: int | None

    def module(self) -> torch.nn.Module:
        """Returns a private FP32 copy of the model, on the CPU and in eval mode.

        Its `forward` takes the values of `Target.example` in order and returns a tuple of tensors.
        """

    def batch(self, size: int) -> Inputs:
        """Returns real inputs on the CPU, at any batch size."""

    def calibration(self, batch_size: int) -> Iterator[Inputs]:
        """Yields full batches, on the CPU, of examples that are never scored."""

    def cached(self, name: str, make: Callable[[Path], object], **key: object) -> Path:
        """Returns the folder that `make` fills, once per model, input shape, machine and `key`."""


@dataclass(frozen=True, kw_only=True)
class Loaded:
    """An artifact as a function, and the facts (JSON values) of what really runs.

    The function takes FP32 or integer tensors on the device and returns tensors on the device,
    which need only stay valid until the next call.
    """

    function: Function
    ran: Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Layer:
    """A language model's linear layer. `input_sizes` has each input channel's mean magnitude.

    `inputs` yields batches of the layer's input rows on a calibration text, as the layers that were
    converted before it give them. It yields none for random weights or an encoder-decoder.
    """

    linear: torch.nn.Linear
    input_sizes: torch.Tensor
    is_output: bool
    inputs: Callable[[], Iterable[torch.Tensor]] = tuple


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """How a variant generates text. The model is loaded in the 32- or 16-bit precision `loads`.

    The `loop` is Transformers' `generate` or photofinish's `static` loop. With `either`, it is
    the static loop if the model allows that. `convert` returns a layer's replacement, or None to
    keep the layer. The static loop passes each repeated block to `compile`, and then passes its
    steps, whose tensors never move, to `replay`. `ran` is called once the steps have run, and
    returns the facts of what ran. A replacement's weights count as one byte each, unless it has
    `bytes_per_weight`.
    """

    loads: Precision
    loop: Literal["generate", "static", "either"] = "static"
    convert: Callable[[Layer], torch.nn.Module | None] | None = None
    compile: Callable[[torch.nn.Module], object] | None = None
    replay: Callable[[Step], Step] | None = None
    ran: Callable[[], Mapping[str, Any]] = dict


class EngineBuild(Protocol):
    """The language model and the cache that an engine builds from."""

    def checkpoint(self) -> Path:
        """Returns a folder with the settings, weights and tokenizer, as Transformers saves them."""

    def cached(self, name: str, make: Callable[[Path], object], **key: object) -> Path:
        """Returns the folder that `make` fills, once per model, machine and `key`."""

    def warn(self, text: str) -> None:
        """Adds a warning to the row."""


@dataclass(frozen=True, kw_only=True)
class EngineTarget:
    """The row that an engine builds or loads. The model gives `vocabulary_size` logits."""

    variant: Variant
    device: torch.device
    threads: int
    vocabulary_size: int


class Session(Protocol):
    """A loaded engine. `ran` holds JSON facts of what has run, and may give `kv_cache_bytes`."""

    @property
    def ran(self) -> Mapping[str, Any]: ...

    def stream(
        self, prompts: Sequence[Sequence[int]], count: int, choose: Choose | None = None
    ) -> Iterator[Sequence[int]]:
        """Yields a new token for every prompt, `count` times, and ignores any end token.

        The prompts may differ in length. The tokens are the likeliest, unless `choose` gives them.
        """


@dataclass(frozen=True, kw_only=True)
class Engine:
    """A runtime that owns its generation loop. `build` and `load` may raise `Unavailable`.

    `unavailable` says quickly why a variant cannot run on a device type, and `unsupported` why the
    engine cannot take a class of Transformers such as `LlamaForCausalLM`. Both give None if it can.
    `export` copies an artifact into a folder, and gives Python source that needs no photofinish.
    That source finds the folder as `HERE`, and defines `load(threads)`, which returns a `Session`.
    """

    build: Callable[[EngineBuild, EngineTarget], Path]
    load: Callable[[Path, EngineTarget], Session]
    unavailable: Callable[[Variant, str], str | None] = lambda *_: None
    unsupported: Callable[[str], str | None] = lambda _: None
    export: Callable[[Path, EngineTarget, Path], str] | None = None


def _only_generates(*_: object) -> NoReturn:
    raise Unavailable(ONLY_GENERATES)


@dataclass(frozen=True, kw_only=True)
class Backend:
    """A runtime. `build` and `load` run in different processes, and both may raise `Unavailable`.

    `unavailable` says quickly why a variant cannot run on a device type, or gives None.
    `export` copies an artifact into a folder, and gives Python source that needs no photofinish.
    That source finds the folder as `HERE`, and defines `load(example)`, which returns a function
    from named NumPy arrays to a list of arrays. A backend generates text in photofinish's loops
    through `decoding`, or in its own as an `engine`, which then needs no `build` or `load` here.
    With `parallel_builds`, `build` may run beside other builds; leave it off if it times kernels.
    A backend that `runs_python` calls the module's own code every time, and traces nothing.

    `variant_for(file, allow_pickle)` describes a `--candidate` file, or gives None if the backend
    does not read its format. `build` must then start from that file when it gets that variant.
    The variant's option `beside` names any files next to it that hold its weights.
    """

    variants: Sequence[Variant]
    build: Callable[[Build, Target], Path] = _only_generates
    load: Callable[[Path, Target], Loaded] = _only_generates
    unavailable: Callable[[Variant, str], str | None] | None = None
    export: Callable[[Path, Target, Path], str] | None = None
    takes_onnx: bool = False
    decoding: Callable[[Variant, torch.device], Decoding] | None = None
    parallel_builds: bool = False
    runs_python: bool = False
    variant_for: Callable[[Path, bool], Variant | None] | None = None
    engine: Engine | None = None
