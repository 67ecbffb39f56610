"""Pure tasks, which run in this process or on workers, and whose results can be checkpointed."""
