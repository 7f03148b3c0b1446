"""Test which requests photofinish makes, with a local server in place of the Hub."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import language
import pytest
import torch
from transformers import AutoModelForCausalLM

from photofinish import InputError
from photofinish.cli import commands
from photofinish.runs.server import start_server

QUICK = "--device cpu --batch-sizes 2 --warmup 1 --iterations 2 --final-pairs 0 --threads 1"
OWN_MODEL = """
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

def build():
    model = AutoModelForCausalLM.from_pretrained(Path(__file__).with_name("neo"), use_cache=False)
    return model, {"input_ids": torch.arange(32).view(8, 4)}
"""


class Recorder(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        gated = self.path.startswith("/owner/gated/")
        self.send_response(401 if gated else 404)
        self.send_header("X-Error-Code", "GatedRepo" if gated else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_POST = do_CONNECT = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def hub(environment, tmp_path_factory):
    """Start a fork server that uses the recorder as its Hub and as its proxy for other hosts."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Recorder) as http:
        http.paths = []
        threading.Thread(target=http.serve_forever, daemon=True).start()
        with pytest.MonkeyPatch.context() as patch:
            for name in ("HF_ENDPOINT", "http_proxy", "https_proxy"):
                patch.setenv(name, f"http://127.0.0.1:{http.server_port}")
            patch.setenv("no_proxy", "127.0.0.1")
            patch.setenv("HF_HOME", str(tmp_path_factory.mktemp("hub")))
            for name in ("HF_HUB_OFFLINE", "HF_HUB_CACHE", "HF_TOKEN"):
                patch.delenv(name, raising=False)
            server = start_server()
        with server:
            yield server, http.paths
        http.shutdown()


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    language.checkpoint("gpt_neo", folder).rename(folder / "neo")
    (folder / "own.py").write_text(OWN_MODEL)
    return folder


@pytest.fixture
def requests(hub):
    """Yield the requested paths. The first test also sees those of the server's start."""
    yield hub[1]
    hub[1].clear()


@pytest.mark.parametrize(
    "command",
    [
        "list",
        "doctor",
        "estimate resnet18 --batch-sizes 1",
        "estimate gpt2 @neo --batch-sizes 1 --prompt-tokens 4 --new-tokens 2",
        f"run @own.py:build --backends eager-fp32 {QUICK}",
        f"run @neo --backends eager-fp32 --prompt-tokens 4 --new-tokens 2 --examples 1 {QUICK}",
        f"train @neo --seq-len 4 --no-advice {QUICK}",
    ],
    ids=lambda command: "-".join(command.split()[:2]),
)
def test_a_command_that_needs_no_download_makes_no_request(
    hub, requests, project, use_server, command
):
    arguments = [each.replace("@", f"{project}/") for each in command.split()]
    use_server(hub[0])
    assert (commands.main(arguments), requests) == (0, [])


def test_a_checkpoints_kernel_is_fetched_only_if_trusted(hub, requests, measure, tmp_path):
    folder = language.checkpoint("llama", tmp_path)
    config = json.loads((folder / "config.json").read_text())
    config["attn_implementation"] = "kernels-community/flash-attn2"
    (folder / "config.json").write_text(json.dumps(config))
    options = {"via": hub[0], "prompt_tokens": (4,), "new_tokens": (2,)}
    with pytest.raises(InputError, match="kernel from the Hub; add --trust-remote-code"):
        measure(str(folder), **options)
    assert requests == []
    with pytest.raises(InputError, match="cannot load"):
        measure(str(folder), trust_remote_code=True, **options)
    assert any("kernels-community" in path for path in requests)


def test_a_model_from_the_users_own_process_trains_without_a_request(
    hub, requests, api, use_server, tmp_path
):
    """Llama's layers are of classes that the `kernels` package makes, and these must unpickle."""
    use_server(hub[0])
    folder = language.checkpoint("llama", tmp_path)
    model = AutoModelForCausalLM.from_pretrained(folder, use_cache=False)
    inputs = {"input_ids": torch.arange(32).view(8, 4)}
    (row,) = api.train(model, inputs, batch_sizes=[2], iterations=2, no_advice=True).rows
    assert (row.status, requests) == ("ok", []), row.reason


@pytest.mark.parametrize(
    ("model", "cure"),
    [("owner/gated", "is gated; ask for access .* HF_TOKEN"), ("owner/absent", "check the name")],
)
def test_a_refused_download_names_its_cure(hub, requests, measure, model, cure):
    with pytest.raises(InputError, match=cure):
        measure(model, via=hub[0])
    assert any(path.startswith(f"/{model}/") for path in requests)
