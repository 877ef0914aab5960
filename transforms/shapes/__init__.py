"""Code that decides by a length, and so pins an export to the example's."""
