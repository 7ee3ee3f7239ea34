"""Measures Slotstream and its peers. Imports nothing: it is also loaded in bare environments."""
