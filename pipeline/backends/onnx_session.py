"""Opens ONNX Runtime sessions that run where they were asked to."""

from __future__ import annotations

from typing import Any

from hopline.errors import HoplineError

PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}


def open_session(model: bytes | str, provider: str = "cpu", stream: int = 0) -> Any:
    """One thread, without spinning. A provider that does not load is an error.

    `stream` is the address of a CUDA stream to compute on, in order with other work there.
    """
    import onnxruntime

    unusable = HoplineError(
        f"ONNX Runtime could not load its {provider} provider.\n"
        "Run `hopline doctor` for the cause, or use the cpu provider."
    )
    if PROVIDERS[provider] not in onnxruntime.get_available_providers():
        raise unusable
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    options.log_severity_level = 4
    onnxruntime.set_default_logger_severity(4)
    settings = {"use_tf32": "0"} if provider == "cuda" else {}  # TF32 is off by 1e-3
    settings |= {"user_compute_stream": str(stream)} if stream else {}
    try:
        session = onnxruntime.InferenceSession(
            model, options, [PROVIDERS[provider]], [settings], enable_fallback=False
        )
    except RuntimeError as error:
        if provider == "cpu":
            raise
        raise unusable from error
    # Asked for CUDA without a GPU, ONNX Runtime takes the CPU and only logs it.
    if session.get_providers()[0] != PROVIDERS[provider]:
        raise unusable
    return session
