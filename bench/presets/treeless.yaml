# `mapping` flights over land without any plant. The checks add the `land` section.
extends: mapping
trees: 0
survey: {slabs: 1}
