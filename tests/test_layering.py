"""Heavy libraries load only where they are needed."""

import subprocess
import sys


def loaded_by(code):
    script = f"{code}\nimport sys\nprint(*sys.modules)"
    return set(
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    )


def test_serving_a_cached_graph_needs_neither_torch_nor_the_lab(toy):
    loaded = loaded_by(
        "import offmap_service.server.run\nfrom offmap_models.monitoring.detector import Detector\n"
        "from offmap_models.loading.open_model import open_model\n"
        f"Detector(open_model({str(toy.model)!r}))"
    )
    assert "onnxruntime" in loaded
    assert not loaded & {"torch", "offmap_models.lab", "minigrid"}


def test_every_command_can_be_listed_without_the_extras():
    loaded = loaded_by("from offmap.cli import offmap\noffmap.main(['--help'], standalone_mode=False)")
    assert "offmap_models.commands.train" in loaded
    assert not loaded & {"torch", "fastapi", "pydantic", "scipy", "onnxruntime", "minigrid"}
