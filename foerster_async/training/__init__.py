"""From a `Bank` to a `Fitted`: the one training loop, budgets, holdout and artifacts."""
