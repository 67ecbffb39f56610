"""Array trees keep their types and values, and decoding runs no foreign code."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as np_st

from deep_forest_core.camera import Camera
from deep_forest_core.compute.array_trees import decode_tree, encode_tree, map_arrays
from deep_forest_core.control_points import ControlMark
from deep_forest_core.flight import View
from deep_forest_core.frames import VerticalDatum

LEAVES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(max_size=4),
    st.floats(width=32).map(np.float32),
    st.sampled_from(
        [*VerticalDatum, Camera.from_fov(4, 3, 50), ControlMark("a", (1, 2, 3), (4, 5))]
    ),
    np_st.arrays(np.uint16, np_st.array_shapes(min_dims=0, min_side=0, max_side=2)),
)
TREES = st.recursive(
    LEAVES,
    lambda nodes: st.lists(nodes) | st.tuples(nodes, nodes) | st.dictionaries(st.integers(), nodes),
    max_leaves=8,
)


@given(TREES)
def test_decode_tree_inverts_encode_tree(tree):
    arrays = []
    text = json.dumps(encode_tree(tree, arrays))
    assert repr(decode_tree(json.loads(text), arrays)) == repr(tree)


def test_encode_tree_lists_each_array_object_once():
    known, new = np.zeros(2), np.ones(2)
    arrays = [known]
    document = encode_tree([new, known, new], arrays)
    assert [id(array) for array in arrays] == [id(known), id(new)]
    assert decode_tree(document, ["known", "new"]) == ["new", "known", "new"]


def test_encode_tree_rejects_other_types():
    with pytest.raises(TypeError, match="builtins:set"):
        encode_tree([{1}], [])


@pytest.mark.parametrize(
    "class_name", ["pathlib:Path", "deep_forest_core.flight:PurePath", "deep_forest_absent:View"]
)
def test_decode_tree_rejects_foreign_class(class_name):
    with pytest.raises(ValueError, match="not a node"):
        decode_tree({"class": class_name, "fields": {"dict": []}}, [])


def test_map_arrays_copies_nodes_and_leaves_original_unchanged():
    view = View("a", np.zeros((3, 4, 1), np.uint8), Camera.from_fov(4, 3, 50), np.eye(4))
    mapped = map_arrays(lambda values: values + 1, {"views": [view]})["views"][0]
    assert (mapped.name, mapped.camera, mapped.image.min()) == ("a", view.camera, 1)
    assert view.image.max() == 0
