"""The networks. Pure JAX, with no knowledge of the event loop."""
