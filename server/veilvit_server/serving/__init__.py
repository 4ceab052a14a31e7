"""Answering queries from the models in memory."""

import sys

# Without its telemetry package, OpenVINO sends nothing and writes nothing to the user's home.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
