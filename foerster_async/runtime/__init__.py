"""Jobs and their threads, cancellation, progress, seeds and the envelope of files."""
