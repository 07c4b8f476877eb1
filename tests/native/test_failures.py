"""An error names what happened, and only the remedies for that."""

import signal
import sys

import pytest

from tapster.native.adapters import AdapterFile
from tapster.native.errors import UNEXPLAINED, OutOfGpuMemory, OutOfMemory, StartupError
from tapster.native.libllama.failures import explain
from tapster.native.loading import loader
from tapster.native.process.exits import explain_exit
from tests.support.rpc import rpc_server

ABORT = 0xC0000409 if sys.platform == "win32" else -signal.SIGABRT


@pytest.mark.parametrize(
    ("code", "last_words", "said", "is_about_memory"),
    [
        (-signal.SIGTERM, "", "told to stop", False),
        (0xC000013A, "", "told to stop", False),
        (-signal.SIGILL, "", "an instruction that this processor refused", False),
        (0xC000001D, "", "an instruction that this processor refused", False),
        (-signal.SIGSEGV, "", f"crashed (SIGSEGV). {UNEXPLAINED}", False),
        (0xC0000005, "", f"crashed (0xC0000005). {UNEXPLAINED}", False),
        (
            ABORT,
            "ggml.c:9: GGML_ASSERT(n > 0) failed\n",
            f"GGML_ASSERT(n > 0) failed. {UNEXPLAINED}",
            False,
        ),
        (
            ABORT,
            "CUDA error: out of memory\n  current device: 0\n",
            "the GPU ran out of memory",
            True,
        ),
        (ABORT, "CUDA error: out of memory\n" + "all is well\n" * 50, UNEXPLAINED, False),
        (ABORT, "  what():  std::bad_alloc\n", "ran out of RAM", True),
        (
            ABORT,
            "CUDA error: no kernel image is available for execution",
            "Update the driver",
            False,
        ),
        (3, "", f"exited with code 3. {UNEXPLAINED}", False),
    ],
)
def test_an_exit_is_explained(code, last_words, said, is_about_memory):
    explained = explain_exit(code, last_words)

    assert said in str(explained)
    assert (
        (explained.error is OutOfMemory)
        == ("Close other programs" in explained.remedy)
        == is_about_memory
    )


@pytest.mark.parametrize(
    ("cause", "kind", "remedy"),
    [
        ("alloc_tensor_range: failed to allocate CUDA0 buffer of size 9", OutOfGpuMemory, "GPU."),
        ("error loading model: unable to allocate Vulkan1 buffer", OutOfGpuMemory, "GPU."),
        ("failed to allocate RPC0[127.0.0.1:9] buffer of size 9", OutOfGpuMemory, "GPU."),
        ("failed to allocate MTL0 buffer of size 9", OutOfGpuMemory, "GPU."),
        ("unable to allocate CUDA_Host buffer", OutOfMemory, "RAM."),
        (
            "failed to allocate CPU_REPACK buffer of size 9; failed to allocate compute pp buffers",
            OutOfMemory,
            "RAM.",
        ),
        ("the file is odd", StartupError, "Known."),
        ("something new", StartupError, UNEXPLAINED),
    ],
)
def test_a_failed_load_gets_the_remedy_for_its_cause(cause, kind, remedy):
    error = explain("It failed", cause, {"odd": "Known."}, in_ram="RAM.", on_gpu="GPU.")

    assert type(error) is kind and str(error).endswith(remedy)


def test_only_a_lack_of_gpu_memory_is_tried_again_with_less(rig, tiny_model, monkeypatch):
    allocate, sizes = loader.allocate, []

    def short_at_first(path, weights, *rest):
        sizes.append((weights.placement.context, *weights.placement.layers))
        if len(sizes) == 1:
            raise OutOfGpuMemory("Full.")
        return allocate(path, weights, *rest)

    monkeypatch.setattr(loader, "allocate", short_at_first)
    with rpc_server() as gpu, pytest.raises(StartupError, match="It must be a LoRA"):
        rig(rpc_servers=gpu, adapters=(AdapterFile(tiny_model(), "not an adapter", 1),))

    assert len(sizes) == 2 and sizes[1] < sizes[0]
