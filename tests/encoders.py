"""Tiny BERT checkpoints with any head, and a way to run an export without photofinish."""

import pickle
import subprocess
import sys

import torch
import transformers

from photofinish.request import Origin
from photofinish.runs.export import export

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "plot", "acting", "sadly"]
WORDS += ["paris", "ada", "who", "is", "in", "##s", ".", "?"]
POSITIONS = 160
RUN = """
import pickle, sys
sys.modules["photofinish"] = None
import predict
call, items = pickle.load(sys.stdin.buffer)
sys.stdout.buffer.write(pickle.dumps(getattr(predict.Predictor(threads=1), call)(items)))
"""


def save_encoder(folder, head="SequenceClassification", labels="abc", **settings):
    """Save a random model whose answers depend on its input, and return it with its tokenizer."""
    tokenizer = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(WORDS)})
    config = transformers.BertConfig(
        **{"vocab_size": len(WORDS), "hidden_size": 16, "intermediate_size": 16},
        **{"num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.7},
        max_position_embeddings=POSITIONS,
        id2label=dict(enumerate(labels)),
        **settings,
    )
    torch.manual_seed(0)
    module = getattr(transformers, f"BertFor{head}")(config).eval().requires_grad_(False)
    for part in (tokenizer, module):
        part.save_pretrained(folder)
    return module, tokenizer


def texts(count, longest=30):
    generator = torch.Generator().manual_seed(count)
    lengths = torch.randint(1, longest + 1, (count,), generator=generator)
    drawn = (torch.randint(5, 14, (int(length),), generator=generator) for length in lengths)
    return [" ".join(WORDS[index] for index in each) for each in drawn]


def exported(results, row, path, server):
    """Export a row of the results at `path`, and return a function that calls its `Predictor`."""
    folder = path.with_name(f"deploy-{row.id}")
    export(row, Origin(results=results, path=path), folder, False, server)

    def call(method, items):
        command, given = [sys.executable, "-c", RUN], pickle.dumps((method, items))
        done = subprocess.run(command, cwd=folder, input=given, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return pickle.loads(done.stdout)

    return call
