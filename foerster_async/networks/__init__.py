"""The networks. They are pure functions of arrays, and know nothing of the event loop."""
