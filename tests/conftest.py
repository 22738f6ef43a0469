import importlib
import shutil
import sys

import pytest
import torch
from hypothesis import settings

from draftline.system.machine import installed

# Before any model's code is imported, or transformers would use these GPU kernels for the references on the CPU.
sys.modules["fla"] = None
targets = importlib.import_module("targets")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The longest files first, so that neither of `make test`'s two processes is left alone with one at the end."""
    longest = ["test_stack", "test_plugin"]
    longest += ["test_server", "test_serving", "test_make", "test_faults", "test_stages", "test_bench"]
    longest += ["test_cluster", "test_lifetime", "test_training", "test_package", "test_offline", "test_resume"]
    items.sort(key=lambda item: longest.index(item.path.stem) if item.path.stem in longest else len(longest))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("vllm") and not installed("vllm"):
        pytest.skip("needs vLLM: run `make setup-vllm`")


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return targets.save_dense(tmp_path_factory.mktemp("dense"))


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return targets.save_hybrid(tmp_path_factory.mktemp("hybrid"))


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright  # A GPU host's environment may not have it.

    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])
