"""Tries out an inference export in a fresh process, and words what its check found."""

from collections.abc import Mapping
from typing import Any

TRIAL = """
predictor = predict.Predictor()
batches = pickle.loads((scratch / "batches.pkl").read_bytes())
answers = [predictor.run(batches[0])]
answered()
answers += map(predictor.run, batches[1:])
items = pickle.loads((scratch / "items.pkl").read_bytes())
predictor(items[: predict.BATCH_SIZE])
predictor.predict(items)
examples = [example for each in predict.examples_of(items) for example in each]
(scratch / "answers.pkl").write_bytes(pickle.dumps((examples, answers)))
"""


def finding(checked: Mapping[str, Any]) -> str:
    text = (
        f"on {checked['examples']} examples its output error is {checked['error_from_row']:g} from "
        "the measured row"
    )
    if checked["error_from_baseline"] is not None:
        text += f" and {checked['error_from_baseline']:g} from the model as it was given"
    return text
