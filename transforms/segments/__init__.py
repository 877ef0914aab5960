"""Loops over images or rows whose pieces are joined again, computed for all pieces at once."""
