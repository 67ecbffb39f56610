"""The five networks of the thesis, which read focal stacks in the frustum of the central view."""
