import cv2

from deep_forest_core.volume.dense import Volume
from support.cli import run_cli
from support.volumes import score_volume


def test_demo_outscores_trivial_baselines_and_writes_figure(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = run_cli("demo", "--seed", 1_000_000).stdout.splitlines()
    [score_line] = (line for line in lines if line.startswith("scene_"))
    model_iou, _, _, profile_iou, all_occupied_iou = map(float, score_line.split()[1:])
    assert (tmp_path / "demo" / "report.html").as_uri() in lines[-1]
    assert model_iou > profile_iou > all_occupied_iou
    # The baseline has its best threshold. The IoU of a calibrated probability peaks near 0.4.
    volume = Volume.load(tmp_path / "demo" / "volume.nc")
    score = score_volume(volume, tmp_path / "demo" / "scene_1000000")
    assert score.compute_confusion(0.4).iou > profile_iou + 0.08
    assert cv2.imread(str(tmp_path / "demo" / "truth_and_prediction.png")).std() > 20
