"""Check each task's reader and metric on ten times the examples, as `scaling` does for classifiers.

The models keep their tokenizer or processor, but are so small that their own time hides little.
"""

import argparse
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
import transformers
from huggingface_hub import hf_hub_download

from benchmarks.harness import finish
from benchmarks.scaling import compared, timed
from benchmarks.tasks import CASES
from photofinish.storage import cache

COPIES = (2, 20)
ENCODER = {"num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 32}
BACKBONE = {"hidden_sizes": [8] * 4, "depths": [1] * 4, "embedding_size": 8}
SMALL: dict[str, dict[str, Any]] = {
    "bert": ENCODER | {"intermediate_size": 32},
    "distilbert": ENCODER | {"hidden_dim": 32},
    "wav2vec2": ENCODER | {"intermediate_size": 32, "conv_dim": [8] * 7},
    "detr": {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    | {"backbone_config": transformers.ResNetConfig(**BACKBONE)},
}


def small_model(name: str, folder: Path) -> str:
    config = transformers.AutoConfig.from_pretrained(name)
    config.update(SMALL[config.model_type])
    getattr(transformers, config.architectures[0])(config).save_pretrained(folder)
    transformers.AutoProcessor.from_pretrained(name).save_pretrained(folder)
    if name.startswith("sentence-transformers/"):
        for file in ("modules.json", "sentence_bert_config.json", "1_Pooling/config.json"):
            hf_hub_download(name, file, local_dir=folder)
    return str(folder)


def repeated(table: pd.DataFrame, copies: int, *keys: str) -> pd.DataFrame:
    """Repeat a table's rows, and make the values in the columns of `keys` differ by copy."""
    parts = ({key: table[key].astype(str) + f" {n}" for key in keys} for n in range(copies))
    return pd.concat(table.assign(**each) for each in parts)


def tagging(data: Path, copy: Path, copies: int) -> None:
    copy.write_text(f"{data.read_text()}\n" * copies)


def questions(data: Path, copy: Path, copies: int) -> None:
    copy.write_text(json.dumps({"data": json.loads(data.read_text())["data"] * copies}))


def retrieval(data: Path, copy: Path, copies: int) -> None:
    (copy / "qrels").mkdir(parents=True)
    for name in ("corpus.jsonl", "queries.jsonl"):
        texts = repeated(pd.read_json(data / name, lines=True, dtype=False), copies, "_id")
        texts.to_json(copy / name, orient="records", lines=True)
    judged = repeated(pd.read_table(data / "qrels/test.tsv"), copies, "query-id", "corpus-id")
    judged.to_csv(copy / "qrels/test.tsv", sep="\t", index=False)


def reranking(data: Path, copy: Path, copies: int) -> None:
    repeated(pd.read_csv(data), copies, "query").to_csv(copy, index=False)


def detection(data: Path, copy: Path, copies: int) -> None:
    coco = json.loads((data / "annotations.json").read_text())
    images, boxes = (pd.DataFrame(coco[key]) for key in ("images", "annotations"))
    images["file_name"] = [str(next(data.rglob(name))) for name in images["file_name"]]
    coco["images"] = repeated(images, copies, "id").to_dict("records")
    coco["annotations"] = repeated(boxes, copies, "image_id").to_dict("records")
    copy.mkdir()
    (copy / "annotations.json").write_text(json.dumps(coco))


def ctc(data: Path, copy: Path, copies: int) -> None:
    clips = pd.read_csv(data / "metadata.csv")
    clips["file_name"] = [data / name for name in clips["file_name"]]
    copy.mkdir()
    repeated(clips, copies).to_csv(copy / "metadata.csv", index=False)


WRITERS: dict[str, Callable[[Path, Path, int], None]] = {
    each.__name__: each for each in (tagging, questions, retrieval, reranking, detection, ctc)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of all sets")
    parser.add_argument("--only", nargs="+", choices=WRITERS, default=WRITERS)
    args, lines = parser.parse_args(), []
    for name in args.only:
        case, found = CASES[name], []
        for copies in COPIES:
            with cache.scratch() as folder:
                WRITERS[name](args.data.resolve() / case.data, data := folder / case.data, copies)
                options = ["--backends=dynamic-int8", "--batch-sizes=4", "--iterations=6"]
                model = small_model(case.model, folder / "model")
                found.append(timed(model, data, *options, *case.options))
        lines.append([name, *compared(*found)])
        print(lines[-1], file=sys.stderr)
    finish([f"{COPIES[0]} → {COPIES[1]} copies of the data", "seconds", "MB"], lines)


if __name__ == "__main__":
    main()
