"""Test estimates of memory and time against real steps and known sizes."""

import itertools

import language
import pytest
import torch
from hypothesis import given, strategies
from torch import nn

from photofinish import InputError
from photofinish.cli.commands import main
from photofinish.estimation import gpus
from photofinish.estimation.allocator import CachingAllocator
from photofinish.estimation.attention import kernel_for
from photofinish.estimation.values import MAX_INTEGERS
from photofinish.processes.remote import Call
from photofinish.results.schema import MB

WIDE = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4, "vocab_size": 2000}


def totals(rows):
    return [row.estimate_bytes["total"] for row in rows]


def real_step(server, function, *arguments):
    """Run a function of `plugins/real_steps.py` in a worker."""
    return server.call(Call(f"real_steps:{function}", arguments))


def test_llama3_1b_has_its_published_size_and_adam_doubles_it(estimated):
    (row,) = estimated("llama3-1b", scenario="training", seq_len=(1024,), optimizers=("adam",))
    count, sizes = 1_235_814_400, row.estimate_bytes
    assert (row.parameters, sizes["parameters"], sizes["optimizer"]) == (
        count,
        4 * count,
        8 * count,
    )
    assert sum(sizes.values()) == 2 * sizes["total"]
    assert sum(sum(each.values()) for each in row.estimate.modules.values()) == sizes["total"]
    assert row.estimate.modules["model.layers.*.mlp"]["parameters"] == 16 * 3 * 2048 * 8192 * 4
    assert row.estimate.guessed is None


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_an_estimate_for_the_cpu_is_what_its_allocator_hands_out(kind, estimated, server, tmp_path):
    folder = language.folder(kind, tmp_path, **WIDE)
    options = {"scenario": "training", "devices": ("cpu",), "seq_len": (64,), "batch_sizes": (8,)}
    rows = estimated(folder, checkpointing=(False, True), **options)
    real = [real_step(server, "peak_bytes", folder, 8, 64, each) for each in (False, True)]
    assert totals(rows) == pytest.approx(real, rel=0.02)
    assert real[1] < 0.9 * real[0]


@pytest.mark.parametrize("batch_size", [1, 16])
def test_one_rank_of_fsdp_takes_what_fully_shard_does(batch_size, estimated, server, tmp_path):
    folder = language.folder("llama", tmp_path, **WIDE)
    options = {"scenario": "training", "devices": ("cpu",), "seq_len": (64,), "world_sizes": (1, 8)}
    alone, ddp, fsdp = totals(rows := estimated(folder, batch_sizes=(batch_size,), **options))
    real = real_step(server, "peak_bytes", folder, batch_size, 64, False, 8)
    assert fsdp == pytest.approx(real, rel=0.05)
    assert ddp - alone == 4 * rows[0].parameters


@pytest.mark.quick
def test_the_kv_cache_holds_every_token_but_the_last(estimated, tmp_path):
    lengths = {"prompt_tokens": (4,), "new_tokens": (60,), "precisions": ("fp32", "bf16")}
    rows = estimated(language.folder("llama", tmp_path), beams=3, **lengths)
    layers, heads, width = 2, 2, 16
    numbers = 2 * layers * (4 * 3) * heads * 63 * width
    assert [row.backend for row in rows] == ["eager-fp32", "eager-bf16"]
    # While the cache grows, one of its four tensors exists twice.
    for row, size in zip(rows, (4, 2), strict=True):
        assert 0.99 < row.estimate_bytes["kv_cache"] / (size * numbers) <= 1.25


def test_attention_is_the_named_gpus_and_only_without_fusion_grows_with_the_square(
    estimated, tmp_path
):
    folder = language.folder("gpt2", tmp_path, max_position_embeddings=2048)
    options = {"scenario": "training", "precisions": ("bf16",), "batch_sizes": (1,)}
    found = {}
    for gpu in ("H100", "NVIDIA A100 80GB", "t4"):
        short, long = estimated(folder, gpu=gpu, seq_len=(1024, 2048), **options)
        growth = long.estimate_bytes["activations"] / short.estimate_bytes["activations"]
        found[long.estimate.gpu] = (*long.estimate.attention, round(growth))
    assert found == {"h100": ("cudnn", 2), "a100-80gb": ("flash", 2), "t4": ("math", 4)}


def test_the_largest_batch_fits_and_the_next_does_not(estimated):
    options = {"scenario": "training", "memory_gb": 2, "image_size": (64,)}
    (row,) = estimated("resnet18", **options)
    largest = row.estimate.largest_batch
    rows = estimated("resnet18", batch_sizes=(largest, largest + 1), **options)
    assert [each.estimate.fits for each in rows] == [True, False]
    assert 0.7 < totals(rows)[0] / (2048 - gpus.CONTEXT_MB) / MB <= 1


def test_a_largest_batch_at_the_end_of_the_search_is_shown_as_such(estimated, tmp_path, capsys):
    estimated(":linear", gpu="h100")
    assert main(["report", str(tmp_path / "estimate.json")]) == 0
    assert "65,536 or more" in capsys.readouterr().out


def test_the_largest_batch_holds_where_its_masks_are_too_large_to_follow(estimated, tmp_path):
    folder = language.folder("gpt2", tmp_path, max_position_embeddings=2048)
    options = {"scenario": "training", "seq_len": (2048,), "precisions": ("bf16",)}
    half, whole = (estimated(folder, memory_gb=size, **options)[0].estimate for size in (40, 80))
    assert half.largest_batch * 2048 < MAX_INTEGERS < whole.largest_batch * 2048
    assert whole.largest_batch / half.largest_batch == pytest.approx(2, rel=0.1)


def test_optimizers_keep_their_own_state_and_frozen_weights_have_none(api):
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(2**15, 2**15, bias=False), nn.Linear(2**15, 8, bias=False))
    model[0].requires_grad_(False)
    options = {"train": True, "batch_sizes": [2], "optimizers": ["sgd", "adam"]}
    rows = api.estimate(model, torch.randn(2, 2**15), **options).rows
    assert [row.estimate_bytes["optimizer"] / MB for row in rows] == [1, 2]
    assert rows[0].estimate_bytes["parameters"] / MB == 4097


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_a_fused_optimizer_keeps_the_state_of_a_plain_one(optimizer, estimated):
    options = {"scenario": "training", "optimizers": (optimizer,), "fused": (False, True)}
    plain, fused = (row.estimate_bytes["optimizer"] for row in estimated("cnn", **options))
    assert fused == pytest.approx(plain, rel=0.05)


def test_a_large_product_takes_the_time_of_its_arithmetic_and_a_thin_one_of_its_weights(api):
    with torch.device("meta"):
        model = nn.Linear(2**15, 2**15, bias=False)
    options = {"gpu": "h100", "precisions": ["bf16"], "batch_sizes": [1, 8192]}
    thin, large = api.estimate(model, torch.randn(2, 2**15), **options).rows
    assert 1 < thin.estimate.roofline_ms / (2**31 / 3350e6) < 1.3
    assert 1 < large.estimate.roofline_ms / (2 * 8192 * 2**30 / 989e9) < 1.4


def test_every_operator_of_a_step_can_be_timed_by_itself(estimated):
    for model in (":tiny_bert", ":residual"):
        (row,) = estimated(
            model, scenario="training", devices=("cpu",), time_operators=True, threads=1
        )
        assert row.estimate.operators_ms > 0
        assert row.estimate.roofline_ms is None


def test_saved_programs_are_estimated_like_their_module(estimated, tmp_path):
    module = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 4)).eval()
    torch.jit.save(torch.jit.script(module), tmp_path / "a.pt")
    free = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(module, (torch.ones(2, 64),), dynamic_shapes=free)
    torch.export.save(program, tmp_path / "a.pt2")
    for name, train in itertools.product(("a.pt", "a.pt2"), (False, True)):
        (row,) = estimated(
            str(tmp_path / name), input_shape=(64,), scenario="training" if train else "inference"
        )
        assert row.estimate_bytes["parameters"] == 4 * (65 * 512 + 513 * 4)
        assert row.estimate_bytes["optimizer"] == 2 * train * row.estimate_bytes["parameters"]


def test_an_estimate_says_when_it_is_a_guess(estimated):
    (known,), (unknown,) = estimated(":branches_on_mask"), estimated(":branches_on_values")
    assert known.estimate.guessed is None
    assert "branches on values" in unknown.estimate.guessed
    assert "cuDNN" in estimated("lstm")[0].estimate.guessed


def test_a_row_that_cannot_fit_is_skipped_unless_it_is_forced(measure):
    options = {"batch_sizes": (1, 4096)}
    small, skipped = measure(":a_gigabyte_an_example", "eager-fp32", preflight=True, **options).rows
    assert (small.status, round(small.estimate_bytes["total"] / 2**30)) == ("ok", 1)
    assert (skipped.status, skipped.diagnosis.bound) == ("oom", "capacity")
    assert "skipped, since it needs about 4,194,30" in skipped.reason
    _, forced = measure(
        ":a_gigabyte_an_example", "eager-fp32", preflight=True, force=True, **options
    ).rows
    assert "skipped" not in (forced.reason or "")


def test_a_report_sets_an_estimate_against_a_later_measurement(
    estimated, measure, tmp_path, capsys
):
    (row,) = estimated(":weights_of_64_mb", devices=("cpu",))
    (real,) = measure(
        ":weights_of_64_mb", "eager-fp32", preflight=True, out=tmp_path / "run.json"
    ).rows
    assert main(["report", str(tmp_path / "estimate.json"), str(tmp_path / "run.json")]) == 0
    error = row.estimate_bytes["total"] / MB / real.memory_mb.process_peak - 1
    assert f"({error:+.1%})" in capsys.readouterr().out.split("against measurements")[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu": "h300"}, "there is no GPU 'h300'; choose from h100"),
        ({"world_sizes": (8,)}, "--world-sizes is for training; add --train"),
        ({"scenario": "training", "strategies": ("fsdp",)}, "needs several GPUs"),
        ({"gpu": "h100", "devices": ("cpu",)}, "an estimate is for one device"),
        ({"batch_sizes": tuple(range(1, 300))}, "299 cases, and 256 is the most"),
        ({"new_tokens": (4,)}, "--new-tokens is for generating text"),
        ({"scenario": "training", "optimizers": ("adan",)}, "there is no optimizer 'adan'"),
    ],
)
def test_what_cannot_be_estimated_is_refused_with_its_cure(options, message, estimated):
    with pytest.raises(InputError, match=message):
        estimated(":linear", **options)


REQUESTS = strategies.lists(
    strategies.tuples(
        strategies.integers(1, 40 * MB) | strategies.integers(1, MB), strategies.booleans()
    ),
    max_size=40,
)


@given(REQUESTS)
@pytest.mark.quick
def test_the_allocators_blocks_never_overlap_and_all_comes_back(requests):
    pool, held = CachingAllocator(None), []
    for wanted, frees in requests:
        held.append(pool.allocate(wanted))
        assert wanted <= held[-1][1] < wanted + MB + 512
        spans = itertools.pairwise(sorted(held))
        assert all(start + size <= following for (start, size), (following, _) in spans)
        if frees:
            pool.free(*held.pop(wanted % len(held)))
    for block in held:
        pool.free(*block)
    pool.release()
    assert pool.reserved == 0


@pytest.mark.gpu
def test_the_allocator_hands_out_what_pytorchs_does(server):
    sizes = (2 ** (26 * torch.rand(60, generator=torch.Generator().manual_seed(0)))).long().tolist()
    pool = CachingAllocator(None)
    blocks = [pool.allocate(size) for size in sizes]
    ours = (sum(size for _, size in blocks), pool.reserved)
    assert ours == real_step(server, "allocated_on_gpu", sizes)


@pytest.mark.gpu
def test_attention_takes_the_kernel_that_pytorch_chooses():
    names = {0: "math", 1: "flash", 2: "efficient", 3: "cudnn"}
    types, capability = (torch.float32, torch.bfloat16), torch.cuda.get_device_capability()
    for dtype, width, heads, masked, queries in itertools.product(
        types, (20, 64, 128), (2, 4), (False, True), (1, 64)
    ):
        query = torch.ones(2, 4, queries, width, dtype=dtype, device="cuda")
        key = query.new_ones(2, heads, 64, width)
        mask = query.new_zeros(2, 1, queries, 64) if masked else None
        real = torch._fused_sdp_choice(query, key, key, mask, enable_gqa=heads != 4)
        case = (dtype, width, heads, masked, queries)
        assert kernel_for(query, key, key, mask, False, capability) == names[real], case
