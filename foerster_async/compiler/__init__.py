"""From a simulator to a `Task`: replay, expressions, graph and a verified batched program."""
