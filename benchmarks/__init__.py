"""Measurements of Offramp beside its peers; docs/benchmarks.md has the commands."""

import os

for _switch in ("ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT", "NNCF_CI"):
    os.environ[_switch] = "1"  # each turns a library's usage reports off
