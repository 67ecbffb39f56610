# The thesis's plantation and survey. It uses the default of every key (see docs/presets.md), as
# does any preset without `extends`.
woodland: null
