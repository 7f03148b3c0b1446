"""Test which examples and labels are taken from a caller's batches, datasets and loaders."""

import itertools
from collections import Counter

import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
)

from photofinish import InputError
from photofinish.datasets.preprocessing import Input
from photofinish.loading import live_data
from photofinish.scenarios.training import live_objects

X = torch.arange(30.0)[:, None].repeat(1, 3)
Y = torch.arange(30) % 2
DATASET = TensorDataset(X, Y)


@pytest.fixture
def read(tmp_path):
    def read(data, labels=None, most=100):
        return live_data.from_tensors(data, labels, [Input("x")], most, tmp_path)[0]

    return read


def pairs(source):
    numbers = (int(item[0][0]) for item in source.items)
    return sorted(zip(numbers, map(int, source.labels), strict=True))


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": list(range(9))},
        {"sampler": SequentialSampler(range(9))},
        {"sampler": SubsetRandomSampler(torch.arange(9))},
        {"batch_sampler": BatchSampler(range(9), 4, drop_last=False)},
        {"batch_sampler": [[0, 1, 2, 3], [8, 7, 6, 5, 4]]},
    ],
)
def test_only_what_a_sampler_visits_is_scored_and_trained_on(read, tmp_path, options):
    loader = DataLoader(DATASET, **options)
    source = read(loader)
    assert (pairs(source), source.label_counts) == ([(i, i % 2) for i in range(9)], None)
    live_objects.hand_over(live_objects.Given(), loader, None, tmp_path)
    assert [int(x[0]) for x, _ in live_objects.take_over(tmp_path).dataset] == list(range(9))


@pytest.mark.parametrize(
    "data",
    [
        list(DataLoader(DATASET, batch_size=10)),
        list(DataLoader(DATASET, batch_size=3)),
        list(DataLoader(DATASET, batch_size=1)),
        list(DataLoader(DATASET, batch_size=64)),
        [(x, y) for x, y in DataLoader(DATASET, batch_size=7)],
        list(DataLoader([{"x": x, "label": y} for x, y in DATASET], batch_size=15)),
        next(iter(DataLoader(DATASET, batch_size=64))),
        list(DATASET),
    ],
)
def test_a_list_of_batches_gives_the_examples_in_them(read, data):
    assert pairs(read(data)) == [(i, i % 2) for i in range(30)]


def test_lists_without_labels_are_recognized_as_batches_or_examples(read):
    assert len(read(list(DataLoader(X, batch_size=7))).items) == 30
    assert len(read(list(DataLoader(TensorDataset(X), batch_size=10))).items) == 30
    images = read(list(torch.ones(5, 3, 4, 4)))
    assert (len(images.items), "torch.cat" in images.notes[0]) == (5, True)


ROWS = torch.arange(4000.0)[:, None]
RARE = (torch.arange(4000) % 400 == 399).long()


class Plain(Dataset):
    def __init__(self, **stated):
        vars(self).update(stated, loaded=0)

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        self.loaded += 1
        return ROWS[index], RARE[index]


class Stream(IterableDataset):
    def __init__(self, examples):
        self.examples = examples

    def __iter__(self):
        return iter(self.examples)


@pytest.mark.parametrize(
    ("data", "step"),
    [
        (TensorDataset(ROWS, RARE), 1),
        (Plain(targets=RARE.tolist()), 1),
        (Subset(Plain(labels=RARE.numpy()), range(1, 4000, 2)), 2),
        (Plain(targets=(1 - RARE).tolist()), 1),
        (Plain(), 1),
        (Stream(TensorDataset(ROWS, RARE)), 1),
        (list(DataLoader(TensorDataset(ROWS, RARE), batch_size=500)), 1),
    ],
    ids=["tensors", "targets", "subset", "transformed targets", "plain", "stream", "batches"],
)
def test_a_rare_class_is_drawn_whole_and_all_labels_are_counted(read, data, step):
    source = read(data)
    assert [number for number, label in pairs(source) if label] == list(range(399, 4000, 400))
    assert source.label_counts == {"0": 4000 // step - 10, "1": 10}
    assert 100 + 32 - 10 <= Counter(source.labels)["0"] <= 100 + 32
    assert pairs(read(data)) == pairs(source)


def test_stated_labels_spare_loading_the_other_examples(read):
    source = read(dataset := Plain(targets=RARE))
    assert dataset.loaded == len(source.items)


def test_the_pass_over_an_endless_stream_stops_and_says_so(read, monkeypatch):
    monkeypatch.setattr(live_data, "MAX_SCANNED_EXAMPLES", 320)
    source = read(Stream(itertools.cycle(DATASET)))
    assert source.label_counts == {"0": 160, "1": 160}
    assert "Only 320 of its labels" in source.notes[-1]


def test_float64_inputs_keep_their_digits(read):
    times = torch.tensor([[1700000001.5], [1700000002.5]], dtype=torch.float64)
    for data in (times, {"x": times}, TensorDataset(times)):
        assert [item[0].item() for item in read(data).items] == [1700000001.5, 1700000002.5]


def test_ragged_labels_get_a_message(read, tmp_path):
    with pytest.raises(InputError, match="one class for each example"):
        read(X[:2], labels=[[0], [0, 1]])
    with pytest.raises(InputError, match="one class for each example"):
        live_data.from_items(["a", "b"], [torch.ones(1), torch.ones(2)], tmp_path)


def test_ragged_targets_of_a_loader_and_further_parts_are_named_as_unused(read):
    source = read(DataLoader(X, 2, collate_fn=lambda rows: (torch.stack(rows), [[0], [0, 1]], "a")))
    assert (len(source.items), source.labels) == (30, None)
    assert source.notes == [
        "These parts of each example are not used: element 2.",
        "The labels are not one class for each example, so they are not used.",
    ]


def test_a_missing_label_costs_its_example(read):
    source = read(X[:3], labels=[1, None, 0])
    assert (pairs(source), len(source.unreadable)) == ([(0, 1), (2, 0)], 1)
