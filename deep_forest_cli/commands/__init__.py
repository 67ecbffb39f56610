"""The subcommands, one per module.

A module's name is the subcommand's name, and the first paragraph of its docstring is the help
text. It defines `add_arguments(parser)` and `execute_command(arguments)`. Modules that load NumPy
are imported inside `execute_command`, so that `--help` stays fast.
"""
