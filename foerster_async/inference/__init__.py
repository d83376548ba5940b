"""From a `Fitted` to a `Posterior`: observations in, draws out."""
