"""Speech to text, by CTC or by Whisper: audio with a `metadata.csv`, scored by word error rate."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from photofinish.datasets.columns import has_columns, read_columns
from photofinish.datasets.folder_files import children, files_under
from photofinish.datasets.free_shapes import Example, FreeShape
from photofinish.datasets.images import AUDIO_SUFFIXES
from photofinish.datasets.records import Table, is_table
from photofinish.datasets.splits import preferred_splits
from photofinish.errors import InputError
from photofinish.interfaces import Head, ModelRequest
from photofinish.quality.bootstrap import Tally, ratio_of
from photofinish.tasks import _processors
from photofinish.tasks._processors import restored
from photofinish.tasks._task import Reading, TaskData, TaskMetric, TaskType

FILES = ("file_name", "filename", "file", "path", "audio", "audio_filepath", "audio_path")
TEXTS = ("text", "transcription", "transcript", "sentence", "normalized_text", "label")


@dataclass(frozen=True)
class Transcriber:
    """An item is an audio file's path, or its samples at the model's `rate`. The answer is text.

    A CTC model has a `vocabulary`, in which the blank is empty. Whisper has a `tokenizer`. A clip
    is cut after `max_samples`, if that is set.
    """

    processor: str
    rate: int
    max_samples: int | None
    vocabulary: list[str] | None = None
    samples_per_frame: int = 1
    tokenizer: Any = None

    def encode(self, item: Any) -> list[Example]:
        samples = self.samples(item)[: self.max_samples]
        # A shorter clip gives a convolutional encoder no frame.
        if len(samples) < self.rate // 20:
            raise ValueError("it is shorter than a twentieth of a second")
        batch = restored(self.processor)([samples], sampling_rate=self.rate, return_tensors="np")
        return [{name: np.asarray(each[0]) for name, each in batch.items()}]

    def cuts(self, item: Any) -> bool:
        return bool(self.max_samples and self.length(item) > self.max_samples)

    def answer(self, item: Any, outputs: Any) -> str:
        if self.vocabulary is None:
            ids = outputs[0][0].astype(int).clip(min=0).tolist()
            return self.tokenizer.decode(ids, skip_special_tokens=True).strip()
        best = outputs[0][0][: self.length(item) // self.samples_per_frame].argmax(axis=-1)
        pieces = (self.vocabulary[index] for index, _ in itertools.groupby(best))
        return " ".join("".join(pieces).split())

    def length(self, item: Any) -> int:
        import soundfile

        if isinstance(item, np.ndarray):
            return len(item)
        return round(soundfile.info(str(item)).duration * self.rate)

    def samples(self, item: Any) -> np.ndarray:
        """Reads a clip in one channel and at the model's rate."""
        import soundfile

        if isinstance(item, np.ndarray):
            return item.astype(np.float32)
        channels, rate = soundfile.read(str(item), dtype="float32", always_2d=True)
        if rate == self.rate:
            return channels.mean(axis=1)
        from scipy.signal import resample_poly

        return resample_poly(channels.mean(axis=1), self.rate, rate).astype(np.float32)


def for_head(head: Head, request: ModelRequest) -> Transcriber | None:
    if not head.architecture.endswith(("ForCTC", "WhisperForConditionalGeneration")):
        return None
    stored, rate = _processors.stored(head.processor), head.processor.sampling_rate
    if not head.architecture.endswith("ForCTC"):
        tokenizer = head.tokenizer.backend_tokenizer
        return Transcriber(stored, rate, head.processor.n_samples, tokenizer=tokenizer)
    tokenizer = head.tokenizer
    spelled = dict.fromkeys(tokenizer.all_special_tokens, "") | {
        tokenizer.word_delimiter_token: " "
    }
    vocabulary = [spelled.get(token, token) for token in head.labels]
    if getattr(tokenizer, "do_lower_case", False):
        vocabulary = [each.lower() for each in vocabulary]
    max_samples = request.input_shape[0] if request.input_shape else None
    return Transcriber(stored, rate, max_samples, vocabulary, head.samples_per_frame)


def free_shape(head: Head) -> FreeShape | None:
    """Whisper's processor pads every clip to 30 seconds, as the model needs."""
    if not head.architecture.endswith("ForCTC"):
        return None
    return FreeShape(("samples",), {"input_values": head.processor.padding_value})


def word_error_rate(answers: Sequence[Any], truths: Sequence[Any]) -> Tally:
    """Divides all edits by all words, in lower case and with punctuation taken out."""
    import jiwer

    plain = jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation()])
    found, right = ([" ".join(plain(text).split()) for text in side] for side in (answers, truths))
    counts = (jiwer.process_words(*pair) for pair in zip(right, found, strict=True))
    edits = [each.substitutions + each.deletions + each.insertions for each in counts]
    return ratio_of(edits, [len(text.split()) for text in right])


def read(reading: Reading) -> TaskData:
    data, unreadable = reading.data, list[str]()
    metadata = _metadata_in(data.path) if data.path.is_dir() else data.path
    if metadata is None or not is_table(metadata):
        files = sorted(files_under(data.path)) if data.path.is_dir() else [data.path]
        if not (clips := [each for each in files if each.suffix.lower() in AUDIO_SUFFIXES]):
            raise InputError(
                f"{data.given} holds no audio; give a folder of clips, with a metadata.csv that "
                "has the columns file_name and text"
            )
        return TaskData(items=clips, truths=None)
    table = Table(metadata, data.encoding)
    asked = data.label_column or data.text_column
    text = {"text": [asked] if asked else TEXTS}
    columns = {"file": FILES, **(text if asked or has_columns(table, text) else {})}
    items, truths = [], []
    for where, row in read_columns(table, columns, {}, unreadable):
        clip = table.folder / str(row["file"]).replace("\\", "/")
        if clip.suffix.lower() in AUDIO_SUFFIXES and clip.is_file():
            items.append(clip)
            truths.append(str(row.get("text")))
        else:
            unreadable.append(f"{where}: there is no audio file {str(row['file'])[:80]}")
    return TaskData(
        items=items, truths=truths if "text" in columns else None, unreadable=unreadable
    )


def _metadata_in(root: Path) -> Path | None:
    splits = {each.name.lower(): each for each in children(root) if each.is_dir()}
    for folder in (root, *(splits[name] for name in preferred_splits(splits, train=False))):
        for file in children(folder):
            if file.name.lower().partition(".")[0] == "metadata" and is_table(file):
                return file
    return None


TASK = TaskType(
    name="transcription",
    metrics=(TaskMetric(name="wer", title="WER", tally=word_error_rate, higher_is_better=False),),
    for_head=for_head,
    read=read,
    free_shape=free_shape,
    helpers=(restored,),
    imports=f"{_processors.IMPORTS}import itertools\n",
)
