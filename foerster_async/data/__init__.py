"""Observations and banks as tables, and the numbers that networks see of them."""
