"""The one place that knows threads, cancellation, progress and seeds."""
