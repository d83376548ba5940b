"""Replays a simulator on stand-in values, to learn each site's rule."""
