"""Model comparison: by evidence where there are densities, and by simulation where not."""
