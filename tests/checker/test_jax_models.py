import json
import subprocess
import sys
from pathlib import Path


def test_jax_functions_and_flax_modules():
    result = subprocess.run([sys.executable, Path(__file__).with_name("jax_cases.py")], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    reports = json.loads(result.stdout)
    assert [name for name, report in reports.items() if report["ok"]] == [
        "guarded where",
        "loop",
        "static flag",
        "nnx",
    ]
    for name in ("guarded where", "loop", "static flag", "nnx"):
        assert reports[name]["comparisons"][-1]["name"] == "gradients under jit"
        assert reports[name]["comparisons"][-1]["status"] == "equal"
    faults = {name: report["mismatches"][0] for name, report in reports.items() if not report["ok"]}
    assert faults["not rewritten"]["source"].endswith("return x / size if size > 0 else x")
    assert "gradient of arguments.0 is nan" in faults["bare where"]["message"]
    assert "Leaked trace" in faults["leak"]["message"]
    assert "float16" in faults["other dtype"]["message"]
    assert "TracerBoolConversionError" in faults["wrong static flag"]["message"]
    assert "batch_stats" in faults["other statistics"]["message"]
    assert "forward mode" in reports["loop"]["gaps"][0]
