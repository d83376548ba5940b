"""From a `Task` to a `Bank`."""
