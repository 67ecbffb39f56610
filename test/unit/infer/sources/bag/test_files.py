"""Discovery of a recording's files."""

import pytest

from deep_forest_core.errors import InputError
from deep_forest_infer.sources.bag.files import find_missing_parts, find_recording_parts


def create_files(directory, *names):
    paths = [directory / name for name in names]
    for path in paths:
        path.touch()
    return paths


def test_find_recording_parts_sorts_by_sequence_number(tmp_path):
    expected = create_files(tmp_path, "a_2.mcap", "a_10.mcap.zstd")
    create_files(tmp_path, "._a_3.mcap", "notes.txt", "a_2.mcap.zstd")
    assert find_recording_parts(tmp_path) == expected


def test_find_recording_parts_raises_for_several_recordings(tmp_path):
    create_files(tmp_path, "a.bag", "b.bag")
    with pytest.raises(InputError, match=r"several bags; pass one of: a\.bag, b\.bag"):
        find_recording_parts(tmp_path)


def test_find_missing_parts_compares_with_metadata(tmp_path):
    (tmp_path / "metadata.yaml").write_text(
        "rosbag2_bagfile_information:\n  relative_file_paths:\n    - a/a_0.db3\n    - a_1.db3\n"
    )
    assert find_missing_parts(create_files(tmp_path, "a_0.db3.zstd")) == ["a_1.db3"]


@pytest.mark.parametrize("text", ["", "a: [", "other_key: 1"])
def test_find_missing_parts_ignores_invalid_metadata(tmp_path, text):
    (tmp_path / "metadata.yaml").write_text(text)
    assert find_missing_parts(create_files(tmp_path, "a_0.db3")) == []
