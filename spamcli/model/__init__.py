"""The one scoring calculation, and the methods that fit its weights."""
