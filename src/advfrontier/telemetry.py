"""Keeps dependencies from reporting to their makers. docs/limits.md says what each would send."""

import os
import sys

SWITCHES = {
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_XET_TELEMETRY_ENABLED": "0",
    "DISABLE_SAFETENSORS_CONVERSION": "true",  # transformers 4 knows no other spelling
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "RAY_USAGE_STATS_ENABLED": "0",
}


def turn_off() -> None:
    """Libraries read these when they are imported, so those that came before us are told directly."""
    os.environ.update(SWITCHES)
    if runtime := sys.modules.get("onnxruntime"):
        runtime.disable_telemetry_events()
    if hub := sys.modules.get("huggingface_hub.constants"):
        vars(hub).update(HF_HUB_DISABLE_TELEMETRY=True)
    if renew := getattr(sys.modules.get("mlflow.telemetry"), "set_telemetry_client", None):
        renew()  # which reads the variable again
