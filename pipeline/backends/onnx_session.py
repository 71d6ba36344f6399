"""Opens ONNX Runtime sessions that run where they were asked to."""

from __future__ import annotations

import contextlib
import functools
import io
import os
from typing import Any

from hopline import gpu
from hopline.backends import denormals
from hopline.errors import HoplineError
from hopline.extras import install_command, missing_extra, require_extra

PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
_SESSION_SETTINGS = {
    "enable_fallback": False,
    # It compares in float32, and so drops float64 steps such as x + 1e-50 and x * (1 + 1e-10).
    "disabled_optimizers": ["NoopElimination"],
}


def runtime(provider: str = "cpu") -> Any:
    """The `onnxruntime` module, of whichever build is installed, if that has the provider."""
    extra, user = "onnx-gpu" if provider == "cuda" else "onnx", f"running ONNX on {provider}"
    require_extra(extra, user, "onnxruntime")
    # Its published builds report their use to Microsoft, unless this is set before they load.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    if PROVIDERS[provider] not in onnxruntime.get_available_providers():
        raise missing_extra(extra, user, "ONNX Runtime's GPU build")
    return onnxruntime


def open_session(model: bytes | str, provider: str = "cpu", stream: int = 0, card: int = 0) -> Any:
    """One thread, without spinning. A provider that does not load is an error.

    `stream` is the address of a CUDA stream to compute on, in order with other work there.
    """
    onnxruntime = runtime(provider)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.log_severity_level = 4
    if provider == "cuda":
        return _open_on_cuda(model, options, stream, card)
    return _flushing_session()(model, options, [PROVIDERS["cpu"]], **_SESSION_SETTINGS)


@functools.cache
def _flushing_session() -> Any:
    """The class of a session that takes denormal numbers as zero while it runs.

    ONNX Runtime has an option for that. But it changes the thread that opens the first session for
    good, the user's own arithmetic included, and it reaches no other thread.
    """
    with denormals.flushed():  # compiles it now, not in the first hop
        pass

    class Session(runtime().InferenceSession):  # type: ignore[misc]
        def run_with_iobinding(self, *arguments: Any) -> None:
            with denormals.flushed():
                super().run_with_iobinding(*arguments)

    return Session


@functools.cache
def _load_cuda_libraries() -> list[str]:
    """CUDA libraries from pip are found only if they are preloaded. Returns those that failed."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runtime("cuda").preload_dlls()
    return [line for line in printed.getvalue().splitlines() if line.startswith("Failed")]


def _open_on_cuda(model: bytes | str, options: Any, stream: int, card: int) -> Any:
    def unusable(cause: str, fix: str) -> HoplineError:
        return HoplineError(f"ONNX Runtime could not load its cuda provider: {cause}.\n{fix}")

    failures = _load_cuda_libraries()
    if not gpu.identity():
        raise unusable("there is no CUDA device or driver", "Use the CPU.")
    settings = {"device_id": str(card), "use_tf32": "0"}  # TF32 is off by 1e-3
    settings |= {"user_compute_stream": str(stream)} if stream else {}
    try:
        session = runtime("cuda").InferenceSession(
            model, options, [PROVIDERS["cuda"]], [settings], **_SESSION_SETTINGS
        )
    except RuntimeError as error:
        raise unusable(gpu.first_line(error), "Use the CPU.") from error
    # Where a library is missing, ONNX Runtime takes the CPU and only logs it.
    if session.get_providers()[0] != PROVIDERS["cuda"]:
        cause = failures[0] if failures else "its log, above, has the cause"
        raise unusable(cause, f"Run:  {install_command('onnx-gpu')}")
    return session
