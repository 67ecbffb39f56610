"""Views in a spill store, as a live survey keeps them."""

import numpy as np

from deep_forest_core.compute import spill_store
from support.stub_model import create_stub_views


def test_stored_view_keeps_its_pixels_after_pages_are_released(monkeypatch):
    monkeypatch.setattr(spill_store, "MEMORY_BUDGET_BYTES", 0)
    [view] = create_stub_views(1)
    stored_view = spill_store.SpillStore().store_view(view)
    spill_store.release_pages()
    assert not np.shares_memory(stored_view.image, view.image)
    np.testing.assert_array_equal(stored_view.image, view.image)
