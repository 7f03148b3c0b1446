"""Small real models, each with one trait that benchmarks tend to get wrong."""

import dataclasses
import os
import signal
import time

import torch
from torch import nn
from transformers import BertConfig, BertForSequenceClassification, GPT2Config, GPT2Model

from photofinish import Examples, Model


def vectors(module, count=16, shape=(8,), name="x"):
    """Wrap a module as a `Model` with seeded random examples, labels and calibration data."""
    generator = torch.Generator().manual_seed(1)
    items = list(torch.randn(2 * count, *shape, generator=generator))
    labels = torch.randint(2, (count,), generator=generator).tolist()
    return Model(
        module=module,
        task="tensor",
        preprocess=lambda chosen: {name: torch.stack(chosen)},
        examples=Examples(name="vectors", items=items[:count], labels=labels),
        calibration=Examples(name="other vectors", items=items[count:]),
    )


def tokenize(texts):
    """Return inputs in a tokenizer's order, which differs from the order in BERT's `forward`."""
    ids = torch.zeros(len(texts), 12, dtype=torch.int64)
    for row, text in zip(ids, texts, strict=True):
        words = [1 + sum(word.encode()) % 49 for word in text.split()][:12]
        row[: len(words)] = torch.tensor(words)
    return {"input_ids": ids, "token_type_ids": ids * 0, "attention_mask": (ids > 0).long()}


def linear():
    return vectors(nn.Linear(8, 3), name="input")


def tiny_bert():
    config = BertConfig(
        vocab_size=50,
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=64,
        initializer_range=0.2,
        num_labels=4,
    )
    return Model(module=BertForSequenceClassification(config), task="text", preprocess=tokenize)


def tiny_gpt2():
    config = GPT2Config(vocab_size=50, n_embd=32, n_layer=1, n_head=2, use_cache=False)
    return Model(module=GPT2Model(config), task="text", preprocess=tokenize)


class BranchesOnMask(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 4)

    def forward(self, input_ids, attention_mask, token_type_ids):
        states = self.embedding(input_ids)
        if attention_mask.all():
            return states.mean(1)
        return (states * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True)


def branches_on_mask():
    """Build a model that branches on its mask, with examples that need no padding."""
    texts = [" ".join(f"w{row * word}" for word in range(20)) for row in range(1, 17)]
    examples = Examples(name="long texts", items=texts)
    return Model(module=BranchesOnMask(), task="text", preprocess=tokenize, examples=examples)


class Wrapped(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.linear = nn.Linear(8, 3)
        self.wrap = wrap

    def forward(self, x):
        return self.wrap(self.linear(x))


@dataclasses.dataclass
class Answer:
    hidden: torch.Tensor
    logits: torch.Tensor
    nothing: None = None


def overflows_fp16():
    return vectors(Wrapped(lambda y: (y * 1e3 * 1e3).log_softmax(1)))


def returns_dict():
    return vectors(Wrapped(lambda y: {"hidden": -y, "logits": y}))


def returns_dataclass():
    return vectors(Wrapped(lambda y: Answer(hidden=-y, logits=y)))


def returns_tensor():
    return vectors(Wrapped(lambda y: y))


def fixed_shape():
    """Build a model whose batch size becomes a constant in any trace."""
    return vectors(Wrapped(lambda y: torch.stack([y[i] * 2 for i in range(len(y))])), count=70)


def outlier_among_batch_mates():
    model = vectors(nn.Linear(8, 3), count=64, name="input")
    model.examples.items[0].mul_(30)
    return model


def convolutions_only():
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return vectors(module, shape=(3, 8, 8), name="input")


def saturating_convolution(groups=1):
    """Build a convolution whose weights all quantize to 127, and its inputs to around 128."""
    conv = nn.Conv2d(16, 16, 3, bias=False, groups=groups)
    nn.init.constant_(conv.weight, 0.1)
    return vectors(nn.Sequential(conv, nn.Flatten()), shape=(16, 8, 8), name="input")


def saturating_depthwise():
    return saturating_convolution(groups=16)


class ReusesAndViews(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)
        self.norm = nn.BatchNorm2d(4)
        self.norm.running_mean.fill_(3)

    def forward(self, x):
        y = self.conv(x)
        return (self.norm(y) + y).view(len(x), -1)


def reuses_and_views():
    return vectors(ReusesAndViews(), shape=(3, 8, 8))


class Temporary(nn.Module):
    def forward(self, x):
        return x * torch.ones(2**24, dtype=torch.float32, device=x.device)[:1].to(x.dtype)


def temporary_of_64_mb():
    return vectors(Temporary())


def weights_of_64_mb():
    def indices(chosen):
        return {"input": (torch.stack(chosen)[:, 0].abs() * 99).long()}

    return dataclasses.replace(linear(), module=nn.Embedding(2**21, 8), preprocess=indices)


def data_of_128_mb():
    module = nn.Sequential(nn.AdaptiveAvgPool1d(2), nn.Flatten())
    return vectors(module, count=128, shape=(1, 2**18), name="input")


class BusyOnGpu(nn.Module):
    def forward(self, x):
        torch.cuda._sleep(20_000_000)
        return x + 1


def busy_on_gpu():
    return vectors(BusyOnGpu())


def fits_in_16_bits_only():
    def allocate(y):
        torch.empty(2**60 if len(y) > 4 and y.dtype == torch.float32 else 1, dtype=torch.uint8)
        return y

    return vectors(Wrapped(allocate))


def embedding_of_2_gb():
    """Build 2.1 GiB of weights. The examples read the last rows, which lie past 2 GiB in a file."""
    rows, width = 2**17 + 2**13, 2**12
    table = torch.empty(rows, width).zero_()
    table[-99:] = torch.randn(99, width)
    module = nn.Sequential(nn.Embedding.from_pretrained(table), nn.Linear(width, 3))

    def indices(chosen):
        return {"input": rows - 1 - (torch.stack(chosen)[:, 0].abs() * 20).long()}

    return dataclasses.replace(linear(), module=module, preprocess=indices)


class OneFragileLayer(nn.Module):
    """The third layer almost ignores one input channel that is 1,000 times the others' size."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32, 32, bias=False) for _ in range(8))
        for layer in self.layers:
            nn.init.orthogonal_(layer.weight)
        self.layers[1].weight.data[0] *= 1000
        self.layers[2].weight.data[:, 0] /= 1000

    def forward(self, x):
        for layer in self.layers:
            x = layer(input=x)
        return x


def one_fragile_layer():
    return vectors(OneFragileLayer(), count=64, shape=(32,))


def one_fragile_layer_on_huge_examples():
    model = one_fragile_layer()
    for example in model.examples.items:
        example.mul_(50)
    return model


class Residual(nn.Module):
    """A residual block, in which only the 64 inner channels can be pruned."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 16, 3, padding=1)
        self.block = nn.Sequential(
            *(nn.Conv2d(16, 64, 1), nn.BatchNorm2d(64), nn.ReLU()),
            *(nn.Conv2d(64, 64, 3, padding=1, groups=64), nn.ReLU()),
            nn.Conv2d(64, 16, 1),
        )

    def forward(self, x):
        y = self.stem(x).relu()
        return (y + self.block(y)).relu().mean((2, 3))


def residual():
    return vectors(Residual(), count=32, shape=(3, 8, 8))


def torch_encoder():
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    return vectors(nn.Sequential(layer, nn.Flatten()), count=32, shape=(5, 32), name="input")


class ReadsOneFeature(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8, bias=False)

    def forward(self, x):
        return self.linear(x)[:, 0].unsqueeze(1)


def reads_one_feature():
    return vectors(ReadsOneFeature())


class FlattensItsQuery(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        return self.query(x).view(-1).view(x.shape) * self.key(x)


def flattens_its_query():
    return vectors(FlattensItsQuery(), shape=(16,))


def broken():
    return vectors(nn.Linear(9, 3), name="input")


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.lstm = nn.Embedding(50, 8), nn.LSTM(8, 8, batch_first=True)

    def forward(self, ids, lengths):
        states, last = self.lstm(self.embedding(ids))
        return states.mean(1) * lengths[:, None], last


def segmenter():
    layers = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 4, 1))
    return layers, torch.randn(40, 3, 8, 8)


def only_five():
    return Wrapped(lambda y: y.view(5, 3)), {"x": torch.randn(5, 8)}


def fits_100():
    def allocate(y):
        torch.empty(2**60 if len(y) > 100 else 1, dtype=torch.uint8)
        return y

    return vectors(Wrapped(allocate))


def a_gigabyte_an_example():
    def allocate(y):
        torch.empty(len(y) * 2**30, dtype=torch.uint8, device=y.device)
        return y

    return vectors(Wrapped(allocate))


class Brightest(nn.Module):
    """Predicts the index of the image's brightest channel."""

    def forward(self, image):
        return image.mean((2, 3))


def random_preprocessing():
    noisy = lambda items: {"input": torch.stack(items) + torch.rand(8)}  # noqa: E731
    return dataclasses.replace(linear(), preprocess=noisy)


def branches_on_values():
    return vectors(Wrapped(lambda y: y.relu() if y.sum() > 0 else y))


def drifts_under_autocast():
    return vectors(Wrapped(lambda y: y if y.dtype == torch.float32 else 9 * y))


class OnRankOne(nn.Linear):
    """On rank 1, this layer kills its process at batch 3, raises at 5 and is slow at 6."""

    def forward(self, x):
        if torch.distributed.is_initialized() and torch.distributed.get_rank() == 1:
            self.calls = vars(self).get("calls", 0) + 1
            if len(x) == 3 and self.calls > 10:
                os.kill(os.getpid(), signal.SIGKILL)
            assert len(x) != 5, "five is too many"
            time.sleep(0.05 * (len(x) == 6))
        return super().forward(x)


def troubled_rank():
    return vectors(OnRankOne(8, 4))
