"""Posteriors over HTTP. Start it with `python -m examples.service`."""
