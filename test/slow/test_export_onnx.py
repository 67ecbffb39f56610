import re

import pytest

from deep_forest_core.grid import MetricGrid
from deep_forest_infer.model.unet.network import run_unet
from deep_forest_infer.pipeline import MappingPipeline
from support.cli import run_cli

pytestmark = pytest.mark.xdist_group("onnx")


@pytest.fixture(scope="module")
def export_model(tmp_path_factory):
    """A function that exports a model once, and returns the command's result and directory."""
    exports = {}

    def get_export(model):
        if model not in exports:
            directory = tmp_path_factory.mktemp("onnx")
            exports[model] = run_cli("export", model, directory / "net.onnx"), directory
        return exports[model]

    return get_export


@pytest.mark.parametrize(("model", "expected_file_count"), [("unet", 3), ("nir", 1), ("v3b", 1)])
def test_export_writes_onnx_files_that_match_torch(export_model, model, expected_file_count):
    result, directory = export_model(model)
    errors = [float(error) for error in re.findall(r"differ by (\S+)", result.stdout)]
    assert len(errors) == len(list(directory.iterdir())) == expected_file_count, result.stderr
    assert max(errors) < 1e-4


def test_onnx_unet_matches_torch_on_real_evidence(export_model, flight):
    import onnxruntime

    _, directory = export_model("unet")
    pipeline = MappingPipeline()
    pipeline.add_views(flight)
    grid = MetricGrid.from_bounds((-8, -6, -2, 8, 6, 18))
    evidence = pipeline.build_model_input().build_evidence(grid).move_to_host()

    session = onnxruntime.InferenceSession(directory / "net.onnx")
    actual = session.run(None, {"input": evidence.channels[None]})[0][0, ..., 0]
    expected = run_unet(pipeline.model.network.voxels, evidence)[..., 0].cpu().numpy()
    assert 0.1 < (actual > 0).mean() < 0.9
    assert ((actual > 0) == (expected > 0)).mean() > 0.99
